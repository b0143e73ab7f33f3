"""The commands search, review and finetune, which `cli` registers. None starts a server."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tubeflow import cli_options as options
from tubeflow.flows import DEFAULT_STORE

ExampleVideo = Annotated[
    str | None, Option("--like", metavar="VIDEO", help="A stored video that shows the action.")
]
ExampleTime = Annotated[
    str | None, Option("--at", metavar="TIME", help="When it does, such as 75 or 1:15.")
]
ExampleActor = Annotated[
    int | None, Option("--actor", metavar="ID", help="Who. By default the most prominent person.")
]
Limit = Annotated[int, Option(metavar="N", min=1, help="The maximum number of results.")]


def run_search(
    text: Annotated[str | None, Argument(help="A description of the action, in English.")] = None,
    store: options.StoreDirectory = DEFAULT_STORE,
    like: ExampleVideo = None,
    at: ExampleTime = None,
    actor_id: ExampleActor = None,
    limit: Limit = 20,
    format_name: Annotated[
        Literal["table", "csv"], Option("--format", help="The output format.")
    ] = "table",
) -> None:
    """Find the people and time ranges that match a description or an example."""
    from tubeflow.tasks.retrieval.similarity_search import search_tracks

    matches = search_tracks(store, text, like=like, at=at, actor_id=actor_id, limit=limit)
    if format_name == "csv":
        import pyarrow as pa

        from tubeflow.storage.exports.table_export import escape_formulas

        table = escape_formulas(pa.Table.from_pandas(matches))
        table.to_pandas().round(3).to_csv(sys.stdout, index=False, lineterminator="\n")
    else:
        _print_table(
            matches.columns[:5],
            ((x.video, x.actor_id, x.start_s, x.stop_s, x.score) for x in matches.itertuples()),
        )


def run_review(
    store: options.StoreDirectory = DEFAULT_STORE,
    labels: options.LabelFilter = None,
    query: Annotated[
        str | None, Option(metavar="TEXT", help="Review this search's results instead of tubes.")
    ] = None,
    like: ExampleVideo = None,
    at: ExampleTime = None,
    actor_id: ExampleActor = None,
    limit: Limit = 100,
    uncertain: Annotated[
        bool, Option("--uncertain", help="Select the scores nearest to 0.5, not the highest.")
    ] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default STORE/review.")] = None,
) -> None:
    """Write a page with a clip of each tube or search result, to accept or reject.

    With --query or --like, --label names the action.
    """
    from tubeflow.storage.store import Store
    from tubeflow.tasks.reporting.review_page import write_review_page
    from tubeflow.tasks.reporting.review_results import select_search_results, select_tube_results

    snapshot = Store(store)
    if (query, like, at, actor_id) == (None, None, None, None):
        results = select_tube_results(snapshot, labels or (), limit, uncertain)
    else:
        results = select_search_results(
            snapshot, labels or (), limit, uncertain, query, like=like, at=at, actor_id=actor_id
        )
    print(write_review_page(snapshot, results, out, uncertain))


def run_finetune(
    paths: Annotated[
        list[str],
        Argument(
            metavar="EXAMPLES",
            help="CSV files with the columns video, start_s, stop_s, label[, actor_id, accepted].",
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The output directory for the model.")],
    store: options.StoreDirectory = DEFAULT_STORE,
    data: Annotated[
        Path | None,
        Option(metavar="ROOT", help="EXAMPLES are annotations of these videos, as for train."),
    ] = None,
    split: options.Split = 1,
    available_only: Annotated[
        bool, Option("--available-only", help="Skip the annotated videos that the store lacks.")
    ] = False,
    replace: options.Replace = False,
) -> None:
    """Add labels to the store's model, from three or more examples of each."""
    from tubeflow.storage.store import Store
    from tubeflow.tasks.retrieval.collection import Collection
    from tubeflow.tasks.retrieval.example_readers import read_annotated_examples, read_example_table
    from tubeflow.tasks.retrieval.finetuning import finetune_model

    collection = Collection.select_records(Store(store))
    examples = [
        example
        for path in map(str, paths)
        for example in (
            read_annotated_examples(path, data, split, available_only, collection)
            if data
            else read_example_table(Path(path).expanduser(), collection)
        )
    ]
    metrics = finetune_model(collection, examples, out, replace)
    print("Cross-validated, at a score of 0.5:")
    _print_table(
        ("label", "examples", "negatives", "precision", "recall", "other windows"),
        ((label, *row[:-1], f"{row.match_fraction:.1%}") for label, row in metrics.items()),
    )
    arguments = ["tubeflow", "reprocess", "--model", str(out.absolute()), "--replace"]
    arguments += ["--labels", ""] * collection.config.requested_labels.text_only
    arguments += ["--store", str(store)] * (store != DEFAULT_STORE)
    print(f"To apply it: {shlex.join(arguments)}")


def _print_table(headings: Iterable[str], rows: Iterable[Sequence[object]]) -> None:
    """Print the first column aligned left, and the others right."""

    def format_cell(value: object) -> str:
        text = f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)
        return text if text.isprintable() else repr(text)

    lines = [[*headings], *([*map(format_cell, row)] for row in rows)]
    first_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for first, *cells in lines:
        print(first.ljust(first_width), *map(str.rjust, cells, widths), sep="  ")
