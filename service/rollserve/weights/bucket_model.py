"""A base model that lives in a bucket, copied into the model cache."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
import obstore
from filelock import FileLock
from obstore.exceptions import BaseError

from rollserve.errors import StartError

_FILES_AT_ONCE = 8
# A request may take 30 s.
_READ_BYTES = 32 * 2**20


def copy_model(url: str, patterns: list[str]) -> Path:
    """The folder is named for the objects' versions, so changed ones are never mixed with old."""
    try:
        bucket = obstore.store.from_url(url)
        listed = bucket.list_with_delimiter()["objects"]
        versions = sorted((each["path"], each["size"], each["e_tag"] or "") for each in listed)
        name = hashlib.sha256(repr((url, versions)).encode()).hexdigest()[:32]
        (folder := Path(hub.constants.HF_HOME, "buckets", name)).mkdir(parents=True, exist_ok=True)

        def copy(key: str, size: int) -> None:
            path = folder / Path(key).name
            with FileLock(f"{path}.lock"):  # Pods may share the cache.
                if not path.exists():
                    with (draft := Path(f"{path}.part")).open("wb") as file:
                        for start in range(0, size, _READ_BYTES):
                            end = min(size, start + _READ_BYTES)
                            file.write(bucket.get_range(key, start=start, end=end))
                    draft.rename(path)

        wanted = {key: size for key, size, _ in versions if any(fnmatch(key, p) for p in patterns)}
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(copy, wanted, wanted.values()))
    except (BaseError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise StartError(f"could not download {url}: {reason}") from error
    return folder
