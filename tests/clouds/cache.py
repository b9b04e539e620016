"""What is slow to make is made once, outside the checkout."""

import fcntl
import hashlib
import shutil

import platformdirs

FOLDER = platformdirs.user_cache_path("dask-vmprovider-tests")


def cached(name, recipe, fill):
    """The folder that ``fill(folder)`` filled. It is made anew when ``recipe`` changes."""
    folder = FOLDER / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder
