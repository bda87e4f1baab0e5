"""The built-in examples, each of which is a model file in this folder."""

from pathlib import Path

EXAMPLES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def summary(name: str) -> str:
    """The comment on an example's first line."""
    return EXAMPLES[name].read_text("utf-8").partition("\n")[0].removeprefix("# ")


def locate(name_or_file: str | Path) -> Path:
    """The file that a name stands for. A file of that name comes before an example."""
    path = Path(name_or_file)
    if path.is_file():
        return path
    if str(name_or_file) not in EXAMPLES:
        raise ValueError(
            f"{name_or_file}: no such file; give a model file, or one of the examples "
            + ", ".join(EXAMPLES)
        )
    return EXAMPLES[str(name_or_file)]
