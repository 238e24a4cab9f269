"""The CLI. Each command parses its arguments, calls an API function and prints the result."""

import json
import signal
import sys
from typing import Annotated, Any

import typer

import polydomain
from polydomain.cli import labels, summaries
from polydomain.cli.progress import open_progress_display
from polydomain.cli.text import escape_text, print_line
from polydomain.config.secrets import redact_secrets
from polydomain.errors import PolydomainError
from polydomain.events import Event, Notice
from polydomain.garbage_collection import raise_gc_threshold

app = typer.Typer(
    help="Train and run domain-adaptive image classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...")
]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A directory, s3://, gs:// or models:/ URI")
]
DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="An image directory, manifest or Parquet file")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ThresholdOption = Annotated[
    float | None, typer.Option(help="Predict the positive class above this probability.")
]


def _call_api(function_name: str, *arguments: Any, **options: Any) -> Any:
    with open_progress_display() as on_event:
        return getattr(polydomain, function_name)(*arguments, on_event=on_event, **options)


def _run_and_print_result(function_name: str, *arguments: Any, **options: Any) -> None:
    result = _call_api(function_name, *arguments, **options)
    summaries.show_result(result.output, result.summary)


def _print_report(report: dict[str, Any], print_text: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)


@app.command()
def demo(
    config_sources: ConfigArguments = None,
    folder: Annotated[
        str, typer.Option(help="Output directory for the generated cards and the model.")
    ] = "polydomain-demo",
) -> None:
    """Train on generated specimen ID cards."""
    _run_and_print_result("demo", *config_sources or (), folder=folder)
    print_line("These figures are on synthetic data.")


@app.command()
def check(config_sources: ConfigArguments = None, as_json: JsonOption = False) -> None:
    """Validate the config, data and resources without training."""
    _print_report(_call_api("check", *config_sources or ()), summaries.show_check, as_json)


@app.command()
def download(config_sources: ConfigArguments = None) -> None:
    """Download the pretrained weights that a job may need, so that it runs without a network."""
    repositories = _call_api("download", *config_sources or ())
    for repository in repositories:
        print_line(f"Cached: {repository}")
    if not repositories:
        print_line("Nothing to download: this job starts from random weights.")


@app.command()
def train(config_sources: ConfigArguments = None) -> None:
    """Pretrain, discover domains, adapt a branch to each, and publish the model."""
    _run_and_print_result("train", *config_sources or ())


@app.command()
def discover(config_sources: ConfigArguments = None, as_json: JsonOption = False) -> None:
    """Discover and print the domains without adapting to them."""
    _print_report(_call_api("discover", *config_sources or ()), summaries.show_discovery, as_json)


@app.command()
def tune(config_sources: ConfigArguments = None) -> None:
    """Search D, M and other hyperparameters, then publish the best model."""
    _run_and_print_result("tune", *config_sources or ())


@app.command()
def update(model: ModelArgument, config_sources: ConfigArguments = None) -> None:
    """Update a model with new data, and write the new version to output."""
    _run_and_print_result("update", model, *config_sources or ())


@app.command()
def predict(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[str, typer.Option("--output", "-o", help=".parquet, .csv or .jsonl")],
    config_sources: ConfigArguments = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add each class's probability.")
    ] = False,
    threshold: ThresholdOption = None,
) -> None:
    """Classify images, writing one row per image in input order."""
    options = {"probabilities": probabilities, "threshold": threshold, "config": config_sources}
    _call_api("predict", model, data, output, **options)
    print_line(f"Predictions: {output}")


@app.command()
def select(
    model: ModelArgument,
    data: DataArgument,
    count: Annotated[int, typer.Option("--count", "-n", help="How many images to select.")],
    output: Annotated[
        str,
        typer.Option("--output", "-o", help=".csv, .parquet, .jsonl, or .json for Label Studio"),
    ],
    config_sources: ConfigArguments = None,
    audit_fraction: Annotated[
        float | None,
        typer.Option(help="The random fraction. Default: 0.3, or 0.7 with decision.bpcer."),
    ] = None,
) -> None:
    """Select the images most worth labelling, for data.labels."""
    options = {"audit_fraction": audit_fraction, "config": config_sources}
    table = _call_api("select", model, data, count, output, **options)
    labels.show_selection(table.to_pylist(), model, data, output)


@app.command()
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    config_sources: ConfigArguments = None,
    as_json: JsonOption = False,
    source_only: Annotated[
        bool, typer.Option("--source-only", help="Use the general branch for every image.")
    ] = False,
    threshold: ThresholdOption = None,
    bpcer: Annotated[
        float | None, typer.Option(help="Set the threshold that gives this BPCER on DATA.")
    ] = None,
) -> None:
    """Evaluate a model on labelled images."""
    options = {"source_only": source_only, "threshold": threshold, "bpcer": bpcer}
    report = _call_api("evaluate", model, data, config=config_sources, **options)
    _print_report(report, summaries.show_evaluation, as_json)


@app.command()
def explain(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[str, typer.Option("--output", "-o", help="A directory")],
    config_sources: ConfigArguments = None,
) -> None:
    """Write a heatmap for each image, and the regions that decide its class."""
    _call_api("explain", model, data, output, config=config_sources)
    print_line(f"Heatmaps and regions.csv: {output}")


@app.command(context_settings={"allow_interspersed_args": False})
def submit(
    command: Annotated[list[str], typer.Argument(metavar="-- VERB [ARGUMENT]...")],
    address: Annotated[str, typer.Option(help="The job server, such as http://127.0.0.1:8265")],
    runtime_env: Annotated[
        str | None, typer.Option(help="A YAML file with a Ray runtime environment to add.")
    ] = None,
    wait: Annotated[
        bool, typer.Option(help="Stream the job's log and return its exit code.")
    ] = True,
) -> None:
    """Run another command as a job on a Ray cluster."""

    def print_notice(event: Event) -> None:
        if isinstance(event, Notice):
            print_line(event.text)

    options: dict[str, Any] = {"address": address, "runtime_env": runtime_env, "wait": wait}
    raise typer.Exit(polydomain.submit(*command, on_event=print_notice, **options))


def main(arguments: list[str] | None = None) -> None:
    # Schedulers stop jobs with SIGTERM. Handle it like SIGINT, so that cleanup runs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise_gc_threshold()
    # The terminal's encoding may not cover every class name or file name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(arguments, prog_name="polydomain")
    except PolydomainError as error:
        print(f"Error: {escape_text(redact_secrets(str(error)))}", file=sys.stderr)
        sys.exit(1)
