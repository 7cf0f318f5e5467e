"""`jaxviz show`: telling what a path holds, and putting that into words."""

from pathlib import Path

from jaxviz.checkpoints import kinds
from jaxviz.checkpoints.locate import read_checkpoint
from jaxviz.checks.tree import check
from jaxviz.compiler.loading import load
from jaxviz.compiler.read_dump import read_dump
from jaxviz.compiler.result import DryRun
from jaxviz.figures.page import START, page
from jaxviz.figures.peak import peak_text
from jaxviz.figures.source_rows import listing_text
from jaxviz.placement import files
from jaxviz.placement.records import Placement
from jaxviz.planning.plan import Plan

Record = DryRun | Placement | Plan
_MOST_LINES = 40
_DUMPED = "module_[0-9]*.txt"


def shown(path: str, html: str | None, **dump_options: str | None) -> str:
    """What to print. With `html`, the page is written and only its name is printed."""
    record = _opened(path, dump_options)
    if html is None:
        return _described(record)
    if _holds_other_content(Path(html).expanduser()):
        raise FileExistsError(
            f"--html would overwrite {html}, which is not a page that jaxviz wrote. "
            "Give another name, or remove that file first."
        )
    files.write_text(html, page(record, Path(path).name))
    return f"Wrote {html}."


def _holds_other_content(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(START)) not in ("", START)


def _opened(given: str, dump_options: dict[str, str | None]) -> Record:
    path = Path(given).expanduser()
    if path.is_dir() and any(path.glob(_DUMPED)):
        return read_dump(path, **dump_options)
    if path.is_file() and path.match(_DUMPED):
        raise ValueError(f"{given} is one file of an XLA dump. Give its folder, {path.parent}.")
    if path.exists() and any(dump_options.values()):
        raise ValueError(
            f"--hardware, --module and --sources are for a folder of XLA's dump, not for {given}."
        )
    if path.is_file() and not _is_checkpoint_file(path):
        return load(path)
    # Only a name with hf:// goes to the hub, so that a mistyped path never does.
    return read_checkpoint(given if "://" in given or not given else path)


def _is_checkpoint_file(path: Path) -> bool:
    return path.match(kinds.INDEX) or path.suffix.lower() in kinds.SUFFIXES - {".json"}


def _described(record: Record) -> str:
    parts = [str(record)]
    if isinstance(record, DryRun):
        parts += [peak_text(record), listing_text(record.listing(), _MOST_LINES)]
    elif isinstance(record, Placement) and record.devices and not record.planned:
        parts.append(str(check(record)))
    return "\n\n".join(parts)
