import dataclasses
import re
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxviz as jv
from jaxviz.cluster import shell, slurm
from jaxviz.cluster.doctor import check_environment
from jaxviz.figures import theme
from jaxviz.workshop import cluster
from tests.cluster.scripts import (
    HEALTHY,
    IDLE,
    MISSING,
    NO_SRUN,
    SRUN,
    UNCLEAR,
    codes,
    outcome,
    script,
)
from tests.helpers import HOSTILE, output_of, python


def task(visible, on_node, local_id=0, layout="1", **more):
    names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if visible is not None else ()
    return dict.fromkeys(names, visible) | {
        "SLURM_JOB_ID": "5",
        "SLURM_STEP_NODELIST": "n[1-2]",
        "SLURM_GPUS_ON_NODE": str(on_node),
        "SLURM_LOCALID": str(local_id),
        "SLURM_STEP_TASKS_PER_NODE": layout,
        **more,
    }


# What Slurm 22.05 gave each task: options, tasks per node, GPUs used by a bare initialize(), and
# for each task its local id, visible GPUs, the node's GPU count, its right ids and its fault.
RECORDED = [
    ("-N2 --ntasks-per-node=1 --gpus-per-node=2", "1(x2)", 2, [(0, "0,1", 2, [0, 1], IDLE)] * 2),
    (
        "-N2 --ntasks-per-node=2 --gpus-per-node=2",
        *("2(x2)", 4, [(0, "0,1", 2, [0], None), (1, "0,1", 2, [1], None)] * 2),
    ),
    ("-N2 --ntasks-per-node=1 --gpus-per-task=2", "1(x2)", 2, [(0, "0,1", 2, [0, 1], IDLE)] * 2),
    (
        "-N2 --ntasks-per-node=2 --gpus-per-task=1",
        *("2(x2)", 2, [(0, "0", 2, [0], None), (1, "1", 2, [0], MISSING)] * 2),
    ),
    (
        "-N1 --ntasks-per-node=2 --gpus-per-task=2",
        *("2", 2, [(0, "0,1", 4, [0, 1], IDLE), (1, "2,3", 4, [0, 1], IDLE)]),
    ),
    (
        "-N1 --ntasks-per-node=2 --gpus-per-task=1 --gpu-bind=none",
        *("2", 2, [(0, None, 2, [0], None), (1, None, 2, [1], None)]),
    ),
    ("-N1 -n1 --gres=gpu:2", "1", 1, [(0, "0,1", 2, [0, 1], IDLE)]),
    (
        "-N2 --gpus=4 --ntasks-per-node=1",
        *("1(x2)", 2, [(0, "0,1,2", 3, [0, 1, 2], IDLE), (0, "0", 1, [0], None)]),
    ),
    ("-w n1 -n1 --gres=gpu:2", "1", 1, [(0, "2,3", 2, [0, 1], IDLE)]),
]


@pytest.mark.parametrize(("options", "layout", "used", "tasks"), RECORDED)
def test_what_a_real_slurm_gave(options, layout, used, tasks):
    for rank, (local_id, visible, on_node, right, fault) in enumerate(tasks):
        environ = task(visible, on_node, local_id, layout, SLURM_PROCID=str(rank))
        assert jv.local_device_ids(environ) == right
        faults = [f.code for f in check_environment(environ).findings if f.severity != "note"]
        assert faults == ([fault] if fault else [])
        assert check_environment(environ | {"JAX_LOCAL_DEVICE_IDS": str(right)[1:-1]}).ok
    allocated = sum(len(right) for *_, right, _ in tasks)
    faults = sorted({fault for *_, fault in tasks if fault})
    assert outcome(options) == (allocated, used, faults)
    bound = any(visible and visible.count(",") + 1 < gpus for _, visible, gpus, *_ in tasks)
    notes = ["bound-gpus"] if bound else []
    assert outcome(options, local_device_ids=jv.local_device_ids) == (allocated, allocated, notes)


@pytest.mark.parametrize(
    "directives",
    [
        "--nodes=2\n--ntasks-per-node=4\n--gpus-per-node=4",
        "--nodes 2\n--tasks-per-node 4\n--gres gpu:4",
        "-N 2 --ntasks-per-n=4 --gpus-per-n a100:4",
        "-N2 -n8 --ntasks-per-node=4 --gres=lscratch:10,gpu:a100_80gb:4",
        "-n 8\n--ntasks-per-node=4\n--gres=gpu:a100:3,gpu:v100",
        "--nodes=2-2  # not --nodes=9\n--ntasks-per-node='4'\n--gres=\"gpu:4\"",
        "-N9 --gres=gpu:1\n-J 'a # -N7' --requeue -N2\n--ntasks-per-node=4 --gres=gpu:4",
        "-N2 --ntasks-per-node=4 --gpus-per-task=1 --gpu-bind=verbose,none",
        "-N2 --ntasks-per-node=4 --tres-per-task=cpu=2,gres/gpu=1 --tres-bind=gres/gpu:none",
        f"{HEALTHY} --gres-flags=enforce-binding --nodelist=a --gpu-freq=high --site-option x",
    ],
)
def test_directives_as_people_write_them(directives):
    assert outcome(directives) == (8, 8, [])


@pytest.mark.parametrize(
    "body",
    [
        "##SBATCH -N9\n# SBATCH -N9\n# srun -n1 python old.py\nsrun python train.py",
        "time /usr/bin/srun -ul --mpi pmix -c 1 python train.py -n 1 --gpus 2 > log 2>&1",
        "srun \\\n  --container-image x --exact \\\n  --ntasks=8 -N2 --ntasks-per-node 4 ./go",
        "srun hostname; srun -n1 nvidia-smi\nsrun jaxviz doctor && srun python train.py",
        'srun --ntasks="$SLURM_NTASKS" -N ${SLURM_NNODES} python train.py',
        'N=8\nARGS="--label -n $N"\nsrun $ARGS python train.py',
        "cat > x <<'EOF'\nit's srun -n1 python x\nEOF\necho ${#a[@]} $#; srun python train.py",
        "head=$(srun -N1 -n1 hostname | head -1)\nsrun bash -c '\n  python train.py\n' &\nwait",
        "if true; then OMP_NUM_THREADS=1 srun python train.py; fi  # it's done",
        "export JAX_LOCAL_DEVICE_IDS=0\nunset JAX_LOCAL_DEVICE_IDS\nsrun python train.py",
    ],
)
def test_bodies_as_people_write_them(body):
    assert outcome(HEALTHY, body) == (8, 8, [])


def test_line_ends_marks_and_indents_change_nothing():
    text = script("-N2\n--gres=gpu:4", "srun \\\n --ntasks-per-node=2 python train.py")
    expected = jv.check_launch(text)
    assert (expected.allocated, expected.used) == (8, 4)
    for variant in (text.replace("\n", "\r\n"), "\ufeff" + text, re.sub("(?m)^", "  ", text)):
        assert jv.check_launch(variant) == expected


@pytest.mark.parametrize(
    ("directives", "body", "expected"),
    [
        ("--nodes=2 --tasks-per-node=1 --gpus=4", SRUN, (4, 2, [IDLE])),
        ("--ntasks=2 --gpus-per-task=8", SRUN, (16, 2, [IDLE])),
        ("-N2 --gres=gpu:2", SRUN, (4, 2, [IDLE])),
        ("--gres=gpu:a100", SRUN, (1, 1, [])),
        ("-N1 -n2 -G4 --gpus-per-task=2", SRUN, (4, 2, [IDLE])),
        ("-N1 -n4 --gres=gpu:2", SRUN, (2, 2, [MISSING])),
        ("-N2 --gpus-per-node=2 --ntasks-per-gpu=1", SRUN, (4, 2, [MISSING])),
        ("-N1 -n2 --gres=gpu:2 --gpu-bind=map_gpu:1,0", SRUN, (2, 1, [MISSING])),
        ("-N1 -n2 --gres=gpu:2", "srun --gpu-bind=single:1 python x", (2, 1, [MISSING])),
        (HEALTHY, "srun --gpus-per-task 1 python x", (8, 2, [MISSING])),
        (HEALTHY, "srun -N1 -n4 python x", (8, 4, [IDLE])),
        (HEALTHY, "srun -n2 python x", (8, 2, [IDLE])),
        (HEALTHY, "srun -n $((SLURM_NNODES * 4)) python x", (8, 8, [])),
        (HEALTHY, "srun -n $((SLURM_NNODES * SLURM_GPUS_ON_NODE / 2)) python x", (8, 4, [IDLE])),
        (HEALTHY, "N=2; N=8; srun -n $N python x \\", (8, 8, [])),
        (HEALTHY, "N=${1:-4}; srun --ntasks-per-node=$N python x", (8, 8, ["launch-assumed"])),
        (HEALTHY, "module load OpenMPI/5.0.3\nmpirun python x", (8, 8, ["mpi-undetected"])),
        ("-N2 --gres=gpu:4", f"export JAX_LOCAL_DEVICE_IDS=$(seq -s, 0 3)\n{SRUN}", (8, 8, [])),
        ("-w a,gpu[01-03,7],r[1-2]n[1-2] --gres=gpu:2", SRUN, (18, 9, [IDLE])),
        (f"{HEALTHY} --exclusive", SRUN, (8, 8, ["launch-assumed"])),
        (
            "-N2 --ntasks-per-node=2 --gres=gpu:4",
            "srun sh -c 'A=$((2 * SLURM_LOCALID))\n"
            "JAX_LOCAL_DEVICE_IDS=$A,$((SLURM_LOCALID * 2 + 1)) python x'",
            (8, 8, []),
        ),
        (HEALTHY, "srun --gres=gpu:2 python x", (8, 4, [MISSING])),
        (HEALTHY, f"export JAX_LOCAL_DEVICE_IDS=0\n{SRUN}", (8, 2, [IDLE])),
        (HEALTHY, f"export JAX_LOCAL_DEVICE_IDS=0,1,2,3\n{SRUN}", (8, 8, [MISSING])),
        ("-N2 --gres=gpu:2", f"JAX_LOCAL_DEVICE_IDS=0,1 {SRUN}", (4, 4, [])),
        ("-N2 --gres=gpu:2", "srun env JAX_LOCAL_DEVICE_IDS=0,1 python x", (4, 4, [])),
        ("-N2 --gres=gpu:2", f"ls\n#SBATCH --ntasks-per-node=2\n{SRUN}", (4, 2, [IDLE, UNCLEAR])),
        (HEALTHY, "echo srun\nsrun hostname\npython train.py", (8, 4, [NO_SRUN])),
        (f"{HEALTHY} --wrap='srun python x'", "", (8, 8, [])),
    ],
)
def test_counts_and_codes(directives, body, expected):
    assert outcome(directives, body) == expected


@pytest.mark.parametrize(
    ("directives", "body", "allocated", "used"),
    [
        ("-N2 --ntasks-per-node=2 --gpus=4", SRUN, 4, None),  # Slurm gave 3 + 1 GPUs.
        ("-N2 -n8 --gres=gpu:4", SRUN, 8, None),  # Slurm gave 7 + 1 tasks.
        ("-n4 --gres=gpu:4", SRUN, None, 4),
        ("-N 1-4 --ntasks-per-node=2 --gres=gpu:2", SRUN, None, None),
        ("-N2 --ntasks-per-node=4 --exclusive", SRUN, None, None),
        (f"{HEALTHY}\nhetjob\n-N1", SRUN, None, None),
        (f"{HEALTHY} --gpu-bind=closest", SRUN, 8, None),
        (HEALTHY, "srun -n $((SLURM_NNODES * MORE)) python x", 8, None),
        (HEALTHY, f"if x; then export JAX_LOCAL_DEVICE_IDS=0; fi\n{SRUN}", 8, None),
        (HEALTHY, "srun bash -c 'CUDA_VISIBLE_DEVICES=$SLURM_LOCALID python x'", 8, None),
        (HEALTHY, f"export JAX_PLATFORMS=cpu\n{SRUN}", 8, None),
        (HEALTHY, "srun bash <<EOF\npython x\nEOF", 8, None),
        (HEALTHY, f"echo 'never closed\n{SRUN}", 8, None),
        (HEALTHY, "srun bash wrapper.sh", 8, 8),
        (HEALTHY, 'read -d "" cmd <<EOF\npython x\nEOF\nsrun bash -c "$cmd"', 8, 8),
        (HEALTHY, "srun $MORE python x", 8, None),
        (HEALTHY, "if x; then N=1; else N=8; fi; srun -n $N python x", 8, None),
        (HEALTHY, "srun -N1 python x", 8, None),
        (HEALTHY, "for i in 1 2; do srun -N1 -n4 python x & done; wait", 8, None),
        (HEALTHY, f"export JAX_LOCAL_DEVICE_IDS=$(cat ids)\n{SRUN}", 8, None),
        (HEALTHY, "mpirun --hostfile h python x", 8, None),
        (HEALTHY, "bash launch.sh", 8, None),
        (HEALTHY, "srun torchrun x.py", 8, None),
        (HEALTHY, f"{SRUN}\nsrun -n1 python plot.py", 8, 8),
        (HEALTHY, "", 8, 8),
    ],
)
def test_a_launch_with_an_open_count_is_not_ok(directives, body, allocated, used):
    assert outcome(directives, body) == (allocated, used, [UNCLEAR])
    report = jv.check_launch(script(directives, body))
    assert report.ok == (None not in (allocated, used))
    assert report.ignoring(UNCLEAR).ok


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("srun -N2 --ntasks-per-node=4 --gpus-per-node=4 python x", (8, 8, [])),
        ("srun -A lab -c2 --gres=gpu:3090:4 --mem=16G \\\n python x $*", (4, 1, [IDLE])),
        ("N=2\nsrun -n1 cp a b\nsrun -N $N --gres=gpu:1 python x &", (2, 2, [])),
        ("srun -N1 -n2 --gres=gpu:${1:-2} python x", (2, 2, ["launch-assumed"])),
        ("srun --gres=gpu:$1 python x", (None, None, [UNCLEAR])),
        ("srun -N $SLURM_NNODES --gres=gpu:1 python x", (None, None, [UNCLEAR])),
        ("salloc -N2 srun --gres=gpu:1 python x", (None, None, [UNCLEAR])),
        ("sbatch --gres=gpu:4 --wrap 'python x'", (None, None, [UNCLEAR])),
    ],
)
def test_without_directives_srun_makes_the_job(text, expected):
    report = jv.check_launch(text)
    assert (report.allocated, report.used, codes(report)) == expected
    assert "asks for no GPUs" not in str(report)
    assert "#SBATCH" not in str(report)


def test_srun_cannot_add_gpus_to_a_batch_job():
    [finding] = jv.check_launch(script("-N2", "srun --gres=gpu:4 python x")).findings
    assert finding.message.startswith("Only srun asks for GPUs")
    assert "in the directives" in finding.fix


@pytest.mark.parametrize("gpus", ["--gres=gpu:4", "--gpus=1", "--gpu-bind=closest -G4", "-t5"])
@pytest.mark.parametrize("body", [SRUN, "python x"])
def test_dropped_nodes_are_named(gpus, body):
    report = jv.check_launch(script(f"--nodes=3 --ntasks=1 {gpus}", body))
    [finding] = [finding for finding in report.findings if finding.code == "dropped-nodes"]
    assert "3 nodes and only 1 task, so Slurm gives it 1 node" in finding.message
    assert not report.ok


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("srun -n2 \\ \n  python x", "space after a backslash"),
        ("mpirun \\  \n  -np 2 python x", "space after a backslash"),
        (f"cat <<EOF \nx \nEOF \n{SRUN}", "No line is exactly 'EOF'"),
    ],
)
def test_trailing_spaces_that_break_a_script_are_named(body, cause):
    report = jv.check_launch(script(HEALTHY, body))
    assert report.used is None
    assert cause in str(report)


def test_the_size_of_the_nodes_settles_questions():
    assert outcome("-N2 --ntasks-per-node=8 --gpus=16", gpus_per_node=8) == (16, 16, [])
    assert outcome("-N1-4 --ntasks-per-node=4 -G16", gpus_per_node=4) == (16, 16, [])
    assert outcome("-N2 --exclusive", gpus_per_node=4) == (8, 2, [IDLE])
    assert outcome("-n4 --gpus-per-task=1", gpus_per_node=1) == (4, 4, [])
    doubtful = jv.check_launch(script("-n4 --gpus-per-task=1"))
    assert [(f.code, f.severity) for f in doubtful.findings] == [
        (MISSING, "warning"),
        (UNCLEAR, "warning"),
    ]


@pytest.mark.parametrize(
    ("nodes", "tasks", "gpus", "severity"),
    [(2, 2, 4, "error"), (1, 4, 4, "note"), (1, 1, 4, "note"), (1, 8, 1, "note")],
)
def test_one_process_needs_no_srun(nodes, tasks, gpus, severity):
    report = jv.check_launch(script(f"-N{nodes} -n{tasks} --gres=gpu:{gpus}", "python x.py"))
    assert (report.allocated, report.used) == (nodes * gpus, gpus)
    body = task(",".join(map(str, range(gpus))), gpus, SLURM_NTASKS_PER_NODE=str(tasks))
    del body["SLURM_STEP_NODELIST"]
    body |= {"SLURM_JOB_NUM_NODES": str(nodes), "SLURM_NTASKS": str(tasks)}
    for checked in (report, check_environment(body)):
        assert [(f.code, f.severity) for f in checked.findings] == [(NO_SRUN, severity)]
    assert jv.local_device_ids(body) == list(range(gpus))


def test_nothing_is_executed_or_passed_on(tmp_path):
    mark = tmp_path / "ran"
    body = f"touch {mark}\nX=$(touch {mark})\nsrun python `touch {mark}`"
    report = jv.check_launch(script(f"-N2 '--gres=gpu:$(touch {mark}):2'", body))
    assert codes(report) == [IDLE]
    assert "touch" not in str(report)
    assert not mark.exists()


SHELL = ["srun ", "mpirun ", "bash -c ", "#SBATCH ", "-n", "<<", "${A:-", "$((", "if ", "fi", "A="]


@given(st.lists(st.sampled_from([*HOSTILE, *"\n '\"$()&;=:,012}`\\", *SHELL])))
def test_any_text_gives_a_report_or_a_value_error(pieces):
    try:
        report = jv.check_launch(script(HEALTHY, "".join(pieces)))
    except ValueError as error:
        assert re.match("Line|On the (srun|mpirun) line|JAX_LOCAL_DEVICE_IDS must", str(error))
    else:
        assert not (report.ok and None in (report.allocated, report.used))
        assert "<img" not in report._repr_mimebundle_()["text/html"]
        assert "onerror" not in report.figure().to_json()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("job.sh", {}, "read_text"),
        (script("--nodes=two"), {}, "Line 2.*whole number"),
        (script("--nodes=$N"), {}, "expands no variables"),
        (script("-n0"), {}, "at least 1"),
        (script("--gpus-per=2"), {}, "ambiguous"),
        (script(HEALTHY, "srun -n x python x"), {}, "srun line"),
        (script("-N 999999999999"), {}, "limit of 32,768"),
        (script("-N 30000 --gres=gpu:500"), {}, "limit of 262,144"),
        (script("-N1 --gpus=1000"), {}, "limit of 512"),
        (script(HEALTHY, "#" * 200_000), {}, "limit of 200,000"),
        (script(HEALTHY, f"A={'x' * 999}\n" + "$A " * 999), {}, "from variables"),
        (script(HEALTHY), {"gpus_per_node": 2}, "Slurm would refuse"),
        (script(HEALTHY), {"gpus_per_node": 0}, "at least 1"),
        (script(HEALTHY), {"local_device_ids": [-1]}, "ids such as"),
        (script(HEALTHY), {"local_device_ids": range(10**12)}, "limit of 512"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_input_is_refused_with_its_cause(text, options, message):
    with pytest.raises(ValueError, match=message):
        jv.check_launch(text, **options)


def test_wrong_types_are_refused():
    with pytest.raises(TypeError, match="read_text"):
        jv.check_launch(Path("job.sh"))
    with pytest.raises(TypeError, match="ids such as"):
        jv.check_launch(script(HEALTHY), local_device_ids="0,1")


def test_the_documented_limits_are_the_real_ones():
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text(encoding="utf-8")
    limits = [shell.SCRIPT_CHARACTERS, slurm.NODES, slurm.TASKS_OR_GPUS]
    limits += [slurm.TASKS_OR_GPUS_PER_NODE, cluster.PROCESSES, cluster.DEVICES_PER_NODE]
    assert re.findall(r"\| ([\d,]+) \|", page) == [f"{limit:,}" for limit in limits]


def test_open_counts_are_called_undecided():
    report = jv.check_launch(script(HEALTHY, "srun $MORE python x"))
    assert str(report).startswith("undecided: The job gets 8 GPUs")
    assert "undecided" in report._repr_mimebundle_()["text/html"]
    assert "undecided" not in jv.check_launch(script(HEALTHY))._repr_mimebundle_()["text/html"]


def test_one_process_is_told_that_it_needs_no_initialize():
    for nodes, told in (1, True), (2, False):
        [finding] = jv.check_launch(script(f"-N{nodes} --gres=gpu:4")).findings
        assert ("fine if the program never calls initialize()" in finding.message) == told
    [finding] = check_environment(task("0,1", 2)).findings
    assert "never calls initialize()" in finding.message


@pytest.mark.parametrize("option", ["--gpus-per-task", "--ntasks-per-gpu", "--gpu-bind"])
def test_the_option_that_binds_is_named(option):
    value = "single:1" if option == "--gpu-bind" else "1"
    [finding] = jv.check_launch(script(f"-N1 -n4 --gres=gpu:4 {option}={value}")).findings
    assert f"{option} hides each task's GPUs" in finding.message


def test_a_report_is_frozen():
    report = jv.check_launch(script("-N2 --gres=gpu:2"))
    assert isinstance(report, jv.Report)
    assert str(report).startswith("JAX uses 2 of 4 GPUs.")
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.used = 4


def test_the_figure_shows_owners_and_faults():
    [cells] = jv.check_launch(script("-N2 --ntasks-per-node=2 --gres=gpu:3")).figure().data
    assert list(map(list, cells.text)) == [
        ["process 0", "process 1", "idle"],
        ["process 2", "process 3", "idle"],
    ]
    alert = [cells.colorscale[2 * code][1] == theme.ALERT for code in cells.z[0]]
    assert alert == [False, False, True]
    [cells] = jv.check_launch(script("-N1 -n2 --gpus-per-task=1")).figure().data
    assert list(cells.text[0]) == ["process 0", "idle", "process 1"]


def test_the_figure_admits_what_is_open():
    assert "may choose another" in jv.check_launch(script("-N2 -G4")).figure().layout.title.text
    assert "no layout" in jv.check_launch(script("-N2")).figure().layout.title.text


def test_a_large_job_draws_small():
    report = jv.check_launch(script("-N 8192 --gres=gpu:32"))
    assert (report.allocated, report.used) == (262_144, 8192)
    figure = report.figure()
    assert figure.layout.height < 500
    assert len(figure.to_json()) < 30_000


@pytest.mark.parametrize(
    ("environ", "ids"),
    [
        ({}, None),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        (task("", 2), None),
        (task("NoDevFiles", 2), None),
        (task("1,-1,2", 1), [0]),
        (task("GPU-8932f937-d72c,GPU-1a2b", 2), [0, 1]),
        (task("MIG-GPU-8932f937/1/0", 2, 1, "2"), [0]),
        (task("4,5,6,7", 4, 1, "2"), [2, 3]),
        (task("0,1,2", 3, 0, "2"), [0, 1]),
        (task("0,1,2", 3, 1, "2"), [2]),
        (task("0", 4, 3, "4"), [0]),  # Under cgroups, every bound task calls its GPU 0.
        (task(None, 4, 1, "2", ROCR_VISIBLE_DEVICES="2,3"), [0, 1]),
        (task(None, 1, ROCR_VISIBLE_DEVICES="2,3", HIP_VISIBLE_DEVICES="1"), [0]),
        (task("0,1", 2, 0, "2(x2),1", SLURM_NODEID="1"), [0]),
        (task("0,1", 2, 0, "2(x2),1", SLURM_NODEID="2"), [0, 1]),
        (task("0,1", 2, 0, "2(x2),1", SLURM_PROCID="4"), [0, 1]),
        (task("0,1", 2, OMPI_COMM_WORLD_LOCAL_RANK="1", OMPI_COMM_WORLD_LOCAL_SIZE="2"), [1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_LOCALID": "1", "SLURM_NTASKS_PER_NODE": "2"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_LOCALID": "1", "SLURM_NTASKS": "2"}, [0]),
    ],
)
def test_local_device_ids(environ, ids):
    assert jv.local_device_ids(environ) == ids


def test_more_tasks_than_gpus():
    with pytest.raises(ValueError, match="4 tasks share this node's 2 GPUs"):
        jv.local_device_ids(task("0,1", 2, 0, "4"))
    for local_id, severity in (0, "warning"), (3, "error"):
        [finding] = check_environment(task("0,1", 2, local_id, "4")).findings
        assert (finding.code, finding.severity) == (MISSING, severity)


def test_an_environment_without_slurm_or_gpus_has_no_findings():
    assert not check_environment({"CUDA_VISIBLE_DEVICES": "0,1"}).findings
    assert not check_environment({"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "a"}).findings
    assert codes(check_environment(task("0,1", 2, JAX_LOCAL_DEVICE_IDS="2,3"))) == [MISSING]


@pytest.mark.slow
def test_no_backend_starts():
    code = """
import os, jax, jaxviz as jv
from jaxviz.cluster.doctor import check_environment
print(jv.local_device_ids(), check_environment(os.environ).ok)
jv.check_launch("#SBATCH -N2 -G4")
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    assert output_of(python(code, **task("2,3", 2))).splitlines()[-1] == "[0, 1] False"


@pytest.mark.slow
def test_real_processes_do_as_predicted(tmp_path):
    bare = cluster.run(2, 1, 2)
    assert bare.devices == jv.check_launch(cluster.script(2, 1, 2)).used == 2
    fixed = cluster.run(1, 2, 4, pass_ids=True, snapshot=tmp_path / "state.json")
    assert (fixed.devices, fixed.ids) == (4, ((0, 1), (2, 3)))
    assert [d.process for d in jv.load(tmp_path / "state.json")["batch"].devices] == [0, 0, 1, 1]


@pytest.mark.slow
def test_processes_end_when_a_job_fails():
    before = set(psutil.Process().children())
    with pytest.raises(TimeoutError, match="was ended"):
        cluster.run(2, 1, 1, timeout=0.1)
    with pytest.raises(RuntimeError, match=r"(?s)Process 1 failed.*asked for GPU 1"):
        cluster.run(1, 2, 1)
    with pytest.raises(ValueError, match="limit of 8"):
        cluster.run(3, 3, 1)
    assert set(psutil.Process().children()) <= before
