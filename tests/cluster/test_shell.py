"""Reading shell text, against what bash does with the harmless snippets written here."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxviz.cluster.shell import Budget, Shell

pytestmark = pytest.mark.once

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is the oracle.")


def read(text):
    """The arguments of the `show` command, and the X that it inherits."""
    shell = Shell({}, True, Budget())
    for command in shell.commands(text):
        if command.words[0] == "show":
            return [*command.words[1:], shell.environment(command).get("X", "none")]


def in_bash(text):
    show = """show() { for a; do printf '%s\\0' "$a"; done; printenv X || echo none; }\n"""
    done = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True, env={})
    return None if done.stderr else done.stdout.removesuffix("\n").split("\0")


@needs_bash
@pytest.mark.parametrize(
    "text",
    [
        "X=1; show",
        "X=1 show",
        "X=1; export X; X=2; show",
        "export X; X=3; show",
        "export X=1; unset X; X=2; show",
        "export X=1; export -n X; show",
        "set -ea; X=1; show",
        "set -o allexport; set +a; X=1; show",
        "declare -rx X=4; show",
        'export "X=1 2"; show $X "$X"',
        "A=1 B=$A; A+=2; show $A$B '$A' \\$A \"'$A'\" a#b # c",
        'A=; show ${1:-8} ${A:-x} ${A-y}z ${B-${C:-5}} "${D:-a b}" ${D:-a b}',
        ': "${N:=4}"; show $N $((N * 2 + ${N})) $(( (N - 11) / 2 )) $((-N % 3))',
        "A=(--a 'b'  # it's\n c); A+=(d); show \"${A[@]}\"",
        'N=4; export X="$(seq -s, 0 $((N - 1)))"; show',
        "A=1; B=2; show --a=$A:$B/c \\\n  next",
        'true "$(echo ")" \'"\')"; cat <<-E >/dev/null\nshow no\n\tE\nshow yes',
        "if true; then X=1; export X; show $X; fi",
        "main() {\n  local N=3\n  show $N\n}\nmain",
        "true && export X=1 && show",
        "N=$((1 << 3)); ((N << 1)); cat <<< a >/dev/null; show",
    ],
)
def test_words_and_variables_are_as_in_bash(text):
    assert read(text) == in_bash(text)


@needs_bash
@given(
    st.recursive(
        st.sampled_from(["0", "3", "17", "N", "$N", "${M:-5}", "-2"]),
        lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*/%"), inner),
        max_leaves=6,
    )
)
def test_arithmetic_is_as_in_bash(expression):
    text = f"N=8; show $(( {expression} ))"
    if expected := in_bash(text):
        assert read(text) == expected
    else:  # It divides by zero.
        assert read(text)[0].startswith("$")


@pytest.mark.parametrize(
    "text",
    [
        "N=1; if x; then N=2; fi",
        "N=1; [ -f x ] && N=2",
        "N=1; x || N=2",
        "case $1 in a) N=1;; *) N=2;; esac",
        "N=1; for N in 2 3; do x; done",
        "N=1; ((N++))",
        "N=1; let N+=1",
        "N=1; read N",
        "N=$(nproc)",
        "N=${SLURM_CPUS_ON_NODE:-1}",
        "N=$((9**9**9))",
        "N=$((010))",
        "N=" + "${A:-" * 500 + "1" + "}" * 500,
    ],
    ids=lambda text: text[:40],
)
def test_what_text_cannot_tell_stays_unknown(text):
    assert "$" in read(f"{text}\nshow $N")[0]
