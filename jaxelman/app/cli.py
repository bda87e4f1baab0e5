"""The `jaxelman` command. Each command imports what it needs, so that `--help` is quick."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from .. import __version__
from ..core.text import printable
from ..files.examples import EXAMPLES, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..files.model_files import Model

NO_RESULT, BAD_INPUT = 1, 2
# An orbit diagram has this many dots for each value, and a figure has room for this many values.
_SAMPLES, _DIAGRAM_POINTS = 64, 10_000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="NAME_OR_FILE",
        help=f"A .toml, .npz, .mat or .safetensors file, or one of {', '.join(EXAMPLES)}.",
    ),
]
InputsOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="One period of the input, a row for each step: .csv, .txt, .npy, .npz, .mat or .toml.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, in full precision.")]
PlotOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw the result in a .png, .svg or .pdf file.")
]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # old code pages lack some signs
    app(arguments, prog_name="jaxelman")


def _print_version(wanted: bool) -> bool:
    if wanted:
        print(f"jaxelman {__version__}")
        raise typer.Exit
    return wanted


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Periodic orbits, equilibria and proofs for recurrent and delayed networks.

    Try `jaxelman analyze ohf`, then `jaxelman template ohf > mine.toml`.
    """


@app.command()
def analyze(
    model: ModelArgument,
    inputs: InputsOption = None,
    json: JsonOption = False,
    plot: PlotOption = None,
    proofs: Annotated[bool, typer.Option(help="Whether to compute certificates.")] = True,
    histories: Annotated[
        int | None, typer.Option(min=1, help="Random histories of a delayed network. [default: 60]")
    ] = None,
    duration: Annotated[float | None, typer.Option(help="How long to run each history.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the random histories.")] = 0,
) -> None:
    """Print a network's orbit, or its equilibria and oscillations, with certificates."""
    with _running():
        from ..models.base import AbstractNetwork
        from .analysis.output import to_json

        figure = _new_figure(plot)
        read = _read(model, inputs)
        if isinstance(read.network, AbstractNetwork):
            from .analysis.discrete import DiscreteAnalysis

            if histories or duration is not None:
                raise ValueError(f"{model}: --histories and --duration are for delayed networks")
            assert read.inputs is not None
            analysis = DiscreteAnalysis.of(read.network, read.inputs, read.guess, proofs)
        else:
            from .analysis.delayed import HISTORIES, DelayedAnalysis

            if duration is not None and not 0 < duration < float("inf"):
                raise ValueError(f"--duration is {duration}, but it must be positive and finite")
            starts = histories or (HISTORIES if read.histories is None else read.histories)
            duration = duration or read.duration
            analysis = DelayedAnalysis.of(read.network, starts, duration, seed, proofs)
        if json:
            print(to_json(analysis.record()))
        else:
            _print_steps(read, inputs)
            _print(analysis.text())
        if analysis.failure:
            _stop(f"{model}: {analysis.failure}", NO_RESULT)
        if figure and plot:
            analysis.draw(figure)
            figure.savefig(plot)


@app.command()
def sweep(
    model: ModelArgument,
    vary: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=START:STOP:COUNT",
            help="A parameter and its values, which may also be listed with commas. gain scales "
            "the recurrent weights, amplitude scales the input and offset adds to it. alpha and "
            "gamma set those factors. delays and decay scale those of a delayed network.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the table in this Zarr store, or resume from it."),
    ] = None,
    plot: PlotOption = None,
    inputs: InputsOption = None,
    starts: Annotated[int, typer.Option(help="Count the attractors from this many starts.")] = 0,
    duration: Annotated[
        float | None, typer.Option(help="How long each delayed network runs, if not as it needs.")
    ] = None,
) -> None:
    """Find what a network does from rest, over a grid of parameters.

    --plot draws a regime map for two parameters, and an orbit diagram for one.
    """
    with _running():
        from ..studies.sweeps.sweep import sweep_grid
        from .variations import builder, count_regimes, parse_grid

        figure = _new_figure(plot)
        read = _read(model, inputs)
        grid = parse_grid(vary, read)
        first, *others = grid.values()
        is_diagram = not others and read.inputs is not None and len(first) <= _DIAGRAM_POINTS
        if figure and not (is_diagram or len(grid) == 2):
            raise ValueError(
                f"--plot needs two --vary options, or one with at most {_DIAGRAM_POINTS:,} values "
                "for a discrete network"
            )
        options = {"starts": starts, "duration": read.duration if duration is None else duration}
        _print_steps(read, inputs)
        table = sweep_grid(builder(read), grid, out, samples=_SAMPLES * is_diagram, **options)
        print(count_regimes(table))
        if figure and plot:
            from .plot import orbit_diagram, regimes

            (orbit_diagram if is_diagram else regimes)(table, figure.add_subplot())
            figure.savefig(plot)


@app.command("continue")
def continue_(
    model: ModelArgument,
    vary: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=LOW:HIGH",
            help="The parameter and its range, with the names of sweep. Further options "
            "NAME=VALUE hold other parameters at a value.",
        ),
    ],
    first: Annotated[
        float | None, typer.Option(metavar="VALUE", help="Where to start, if not at LOW.")
    ] = None,
    depth: Annotated[
        int, typer.Option(min=0, help="Also follow the branches that are born, to this depth.")
    ] = 0,
    json: JsonOption = False,
    plot: PlotOption = None,
    inputs: InputsOption = None,
) -> None:
    """Follow an orbit, equilibrium or oscillation along a parameter, and print its bifurcations."""
    with _running():
        from ..dynamics.continuation.arguments import NoBranchError
        from ..dynamics.continuation.diagram import bifurcation_diagram
        from .analysis import branches as report
        from .analysis.output import to_json
        from .variations import builder, parse_range

        figure = _new_figure(plot)
        read = _read(model, inputs)
        ranges, at = parse_range(vary, read)
        at |= {} if first is None else dict.fromkeys(ranges, first)
        try:
            found = bifurcation_diagram(builder(read), ranges, at, depth=depth)
        except NoBranchError:
            noun = "equilibrium" if read.inputs is None else "orbit"
            _stop(f"{model}: no isolated {noun} was found to start from; try --first", NO_RESULT)
        if json:
            print(to_json(report.record(found)))
        else:
            _print_steps(read, inputs)
            _print(report.text(found))
        if figure and plot:
            from .plot import branches

            branches(found, figure.add_subplot())
            figure.savefig(plot)
        for number, branch in enumerate(found, 1):
            if not branch.success:
                _stop(f"{model}: branch {number} ends early, {branch.result}", NO_RESULT)


@app.command()
def template(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(EXAMPLES)}.")] = "ohf",
) -> None:
    """Print a built-in example's model file, to start your own from."""
    if name not in EXAMPLES:
        _stop(f"{name} is not an example; choose one of {', '.join(EXAMPLES)}", BAD_INPUT)
    print(EXAMPLES[name].read_text("utf-8"), end="")


@app.command()
def examples() -> None:
    """List the built-in examples."""
    for name in EXAMPLES:
        print(f"{name:12}{summary(name)}")


@contextlib.contextmanager
def _running() -> Iterator[None]:
    """Compute in float64, and turn a complaint about the input into one line."""
    import jax

    from ..core.results import NumericalWarning

    jax.config.update("jax_enable_x64", True)
    try:
        with warnings.catch_warnings(action="ignore", category=NumericalWarning):  # reports say it
            yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        _stop(str(error), BAD_INPUT)


def _stop(message: str, status: int) -> NoReturn:
    print("error:", printable(message.replace("\n", " ")), file=sys.stderr)
    raise typer.Exit(status)


def _print(report: str) -> None:
    """A report may quote the names in a model file, which must not steer the terminal."""
    print(*map(printable, report.split("\n")), sep="\n")


def _print_steps(read: "Model", file: Path | None) -> None:
    """Say how a file of inputs was read, so that a header taken for a step shows."""
    if file is not None and read.inputs is not None:
        steps, width = read.inputs.shape
        _print(f"{file}: {steps} step{'s' * (steps > 1)} of {width} input{'s' * (width > 1)}\n")


def _read(model: str, inputs: Path | None) -> "Model":
    from ..files.model_files import read_model
    from ..models.base import AbstractNetwork

    read = read_model(model, inputs)
    if isinstance(read.network, AbstractNetwork) and read.inputs is None:
        raise ValueError(
            f"{model}: the key inputs is missing; give one period of the input, a row for each "
            "step, with --inputs FILE" + " or under that key" * (not model.endswith(".safetensors"))
        )
    return read


def _new_figure(path: Path | None) -> "Figure | None":
    """An empty figure, once it is clear that it can be saved. That spares a wasted run."""
    if path is None:
        return None
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained", dpi=150)
    if path.suffix.lower()[1:] not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"{path}: --plot cannot write this ending; use .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: the folder {path.parent} does not exist; create it first")
    return figure
