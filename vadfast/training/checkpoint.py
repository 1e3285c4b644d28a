"""Training's state in a file, from which a rerun goes on as if it had never stopped."""

import contextlib
import glob
import hashlib
import json
import math
import os
import re
import shutil
import time
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor, nn

from ..data.ranks import Ranks
from ..data.transform import Transform
from ..io.outputs import check_outputs, replacing, saving
from ..model.settings import Options
from ..sources.training_data import TrainingData

_FORMAT = 2
_HEADER = "vadfast-checkpoint.json"
_WORK_PER_SAVE = 20  # training goes on for this many times as long as the last save took
_BLOCK = 1 << 22  # elements

State = dict[str, Any]  # of JSON values; its "place" says how far training is, and only grows


class Checkpoint:
    """A zip file of a header and raw tensors, which is written and read a block at a time.

    Ranks cannot all replace their files at one instant. So each keeps two, and writes to them in turn.

    Attributes:
        state: What was saved, or None if training has yet to begin.
    """

    def __init__(self, path: Path, identity: State, ranks: Ranks) -> None:
        self._identity, self._ranks = json.loads(json.dumps(identity)), ranks
        self._paths = [path] if ranks.count == 1 else [Path(f"{path}.{ranks.index}{s}") for s in "ab"]
        check_outputs(self._paths)
        for each in self._paths:  # a fit that was killed while it saved has left a part of a file
            for folder in each.resolve().parent.glob(glob.escape(_partial(each)) + "*"):
                shutil.rmtree(folder, ignore_errors=True)
        self._read(Path(f"{path}.0a") if ranks.count == 1 else path)  # refuses that of other ranks
        own = {tuple(state["place"]): (each, state) for each in self._paths if (state := self._read(each))}
        places = ranks.gather(set(own))
        self.state: State | None = None
        if common := set.intersection(*places):
            newest, self.state = own[max(common)]
            self._paths.sort(key=lambda each: each == newest)
        elif max(map(len, places)) > 1:
            raise ValueError(
                f"some ranks' files of the checkpoint {path} are lost; delete the rest to start anew"
            )
        self._next_save = 0.0

    def restore(self, tensors: dict[str, Tensor]) -> None:
        try:
            with zipfile.ZipFile(self._paths[-1]) as archive:
                for name, tensor in tensors.items():
                    if archive.getinfo(name).file_size != tensor.nbytes:
                        raise ValueError(f"{name} has another size")
                    with archive.open(name) as file:
                        for block in _blocks(tensor):
                            block.copy_(
                                torch.frombuffer(bytearray(file.read(block.nbytes)), dtype=block.dtype)
                            )
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(f"the checkpoint {self._paths[-1]} is damaged ({error}); delete it") from error

    def due(self) -> bool:
        return all(self._ranks.gather(time.monotonic() >= self._next_save))

    def save(self, state: State, tensors: dict[str, Tensor]) -> None:
        began, path = time.monotonic(), self._paths[0]
        with replacing(path, _partial(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(_HEADER, json.dumps({"identity": self._identity, "state": state}))
            for name, tensor in tensors.items():
                with archive.open(name, "w", force_zip64=True) as file:
                    for block in _blocks(tensor):
                        file.write(block.cpu().numpy().data)
        self._paths.reverse()
        self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - began)

    def _read(self, path: Path) -> State | None:
        if not path.is_file():
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read(_HEADER))
            differ = [name for name, own in self._identity.items() if header["identity"].get(name) != own]
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint; delete it, or name another"
            ) from error
        if differ:
            raise ValueError(
                f"the checkpoint {path} is from a run that differs in its {' and '.join(differ)}; "
                "delete it to start anew, or name another"
            )
        return header["state"]


def checked_path(path: object, X: object) -> Path:
    """Before any slow work."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
    check_outputs([Path(path)], Path(X) if isinstance(X, str | os.PathLike) else None)
    return Path(path)


@contextlib.contextmanager
def reserved(path: Path, rank: int = 0) -> Iterator[None]:
    """Keeps other fits off the checkpoint. The system frees the lock if the process is killed."""
    # The lock needs a file of its own, as each save replaces the checkpoint. A lone fit shares rank 0's.
    target = path.resolve()
    lock_path = target.with_name(f".{target.name}.{rank}.lock")
    with contextlib.ExitStack() as held:
        with saving(path):
            try:
                held.enter_context(filelock.FileLock(lock_path, blocking=False))
            except filelock.Timeout:
                raise ValueError(
                    f"another fit is using the checkpoint {path}; wait for it to end, or name another"
                ) from None
        try:
            yield
        finally:  # while still locked, or it could be another fit's by then
            with contextlib.suppress(OSError):  # on Windows, filelock removes it
                lock_path.unlink()


def layout_of(module: nn.Module | None) -> str:
    """Its `repr`, less the addresses of objects, which differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(module))


def open_checkpoint(
    path: Path,
    data: TrainingData,
    transform: Transform,
    settings: Options,
    module: nn.Module | None,
    ranks: Ranks,
) -> Checkpoint:
    """It resumes only a run that agrees in all that decides it. The backend and threads may change."""
    cells, weights = hashlib.sha256(), hashlib.sha256(layout_of(module).encode())
    for _, values in data.chunks():
        cells.update(values.nan_to_num(math.inf).cpu().numpy().tobytes())  # one pattern for all gaps
    # A rerun's module starts from other random weights. Those that are trained come from the file anyway.
    for value in (*module.parameters(), *module.buffers()) if module is not None else ():
        weights.update(
            str(value.shape).encode() if value.requires_grad else value.double().cpu().numpy().tobytes()
        )
    schema = data.table.schema
    options = {name: value for name, value in asdict(settings).items() if name != "container"}
    identity = options | {
        "format": _FORMAT,
        "data": cells.hexdigest(),
        "columns": [(column.name, column.kind, column.categories) for column in schema.columns],
        "bounds": transform.bounds.tolist(),
        "decoder": weights.hexdigest(),
        "number of ranks": ranks.count,
    }
    return Checkpoint(path, identity, ranks)


def _partial(path: Path) -> str:
    return f".{path.resolve().name}.partial-"


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    return (block for block in tensor.view(-1).split(_BLOCK) if len(block))
