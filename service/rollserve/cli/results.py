"""`rollserve compare` and `rollserve report`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from rollserve.cli import tables
from rollserve.cli.commands import DEFAULTS, Common
from rollserve.cli.output import Flag, show
from rollserve.client.synchronous import Client
from rollserve.core.text import Decode
from rollserve.errors import BadRequestError, NotFoundError, RollserveError, UnavailableError
from rollserve.evaluation import summary
from rollserve.evaluation.report import Item, write_report
from rollserve.evaluation.results import read_results


def compare(first: Path, second: Path, /, *, json: Flag = False) -> None:
    """Pair two graded results of eval by row, and give the difference with its interval.

    Args:
        first: The output of eval with --grader.
        second: Another, for the same rows.
        json: Print JSON, for scripts.
    """
    found = summary.compare(first, second)
    show(json, found.wire(), tables.comparison(found))


def report(
    source: Path | None = None,
    /,
    *,
    output: Path,
    policy: str | None = None,
    tokenizer: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Write a run's timeline and samples as one HTML file that needs no network.

    Args:
        source: The output of eval, or JSONL with a group on each line.
        output: The HTML file. It is replaced.
        policy: Without a source, show this policy's closed episodes.
        tokenizer: A model's name or folder. Default: the service's model.
    """
    if (source is None) == (policy is None):
        raise BadRequestError("give either a file of results, or --policy for its episodes")
    if output.suffix.lower() not in (".html", ".htm"):  # So it replaces no results.
        raise BadRequestError(f"--output must end in .html, and {output} does not")
    with common.client() as client:
        items = map(Item.of_group, read_results(source)) if source else _episodes(client, policy)
        decode, unfinished = _decoder(client, tokenizer), output.with_name(f".{output.name}.part")
        try:
            with unfinished.open("w", encoding="utf-8") as file:
                count = write_report(file, source.name if source else str(policy), items, decode)
            unfinished.replace(output)
        except OSError as error:
            raise BadRequestError(f"cannot write {output}: {error.strerror}") from None
        finally:
            with suppress(OSError):
                unfinished.unlink()
    common.show({"output": str(output), "samples": count}, f"{output} has {count} samples")


def _episodes(client: Client, policy: str | None) -> Iterator[Item]:
    if not (closed := [each for each in client.episodes(policy) if each.closed_at]):
        raise NotFoundError(f"{policy} has no closed episode")
    for each in closed:
        with suppress(NotFoundError):  # Retention has just removed it.
            yield Item.of_episode(client.get_episode(each.episode_id))


def _decoder(client: Client, name: str | None) -> Decode:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise RollserveError("report needs tokenizers; add the report extra") from None
    revision = None
    if name is None:
        try:
            name, revision = (status := client.status()).model, status.revision
        except UnavailableError as error:
            raise UnavailableError(f"{error}. Without it, give --tokenizer.") from None
    try:
        if (path := Path(name).expanduser()).exists():
            found = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            found = Tokenizer.from_pretrained(name, revision or "main")
    except Exception as error:  # It raises nothing narrower.
        reason = str(error).partition("\n")[0]
        raise BadRequestError(
            f"{name} has no tokenizer.json here; see --tokenizer. {reason}"
        ) from None
    return partial(found.decode, skip_special_tokens=False)
