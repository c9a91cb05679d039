"""Keep a reference's outputs, so that another run on the same model and data need not compute them."""

import contextlib
import hashlib
import io
import json
import zipfile
from dataclasses import astuple

import numpy as np

from specmgr import __version__
from specmgr.core.agreement import ExpectedOutput, Sample
from specmgr.core.calls import Request, Slot
from specmgr.core.errors import SpecmgrError
from specmgr.core.files import cache_path, make_folder, stamps, unused_in_cache, write_atomically
from specmgr.iree.release import COMPILER_VERSION
from specmgr.measure.records import ModelOutputs
from specmgr.measure.reference.job import ReferenceJob
from specmgr.model.importers import ImportedModel
from specmgr.results import ReferenceName


class CachedOutputs:
    """The place in the cache for one job's outputs. A cache that cannot be read or written only costs time."""

    def __init__(self, name: ReferenceName, job: ReferenceJob) -> None:
        self._name, self._job, self._requests = name, job, (*job.requests, *job.other_requests)
        self._path = cache_path() / "references" / f"{self._key()}.npz"

    def read(self) -> ModelOutputs | None:
        with (
            contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            np.load(self._path) as file,
        ):
            by_request: dict[Request, dict[Slot, ExpectedOutput]] = {one: {} for one in self._job.requests}
            for row, (place, slot, counts) in enumerate(json.loads(str(file["outputs"]))):
                first, second = (Sample(count, file[f"{row}.{run}"]) for run, count in enumerate(counts))
                own = by_request.setdefault(self._requests[place], {})
                own[Slot(*slot)] = ExpectedOutput(first, second, self._job.roundoff)
            self._path.touch()
            return ModelOutputs(self._name, by_request, int(file["tameness"]))
        return None

    def write(self, outputs: ModelOutputs) -> None:
        rows = [
            (self._requests.index(request), astuple(slot), (one.sample, one.jittered))
            for request, own in outputs.by_request.items()
            for slot, one in own.items()
        ]
        arrays = {
            f"{row}.{run}": one.values for row, (*_, runs) in enumerate(rows) for run, one in enumerate(runs)
        }
        listed = [(place, slot, [one.count for one in runs]) for place, slot, runs in rows]
        arrays["outputs"] = np.array(json.dumps(listed))
        arrays["tameness"] = np.array(outputs.tameness)
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        with contextlib.suppress(OSError, SpecmgrError):
            make_folder(self._path.parent)
            for old in unused_in_cache(self._path.parent):
                old.unlink()
            write_atomically(self._path, content.getvalue())

    def _key(self) -> str:
        job, source = self._job, self._job.source
        # An object's archive is in a new folder each time, so that one goes by its content.
        known = {str(source.archive): source.archive_digest} if isinstance(source, ImportedModel) else {}
        files = [(scope, known.get(path) or stamps([path])) for scope, path in job.parameter_files]
        settings = (__version__, COMPILER_VERSION, self._name, job.flags, job.roundoff, self._requests, files)
        digest = hashlib.sha256(repr(settings).encode())
        digest.update(source.read())
        for given in (given for request in self._requests for call in request for given in call.inputs):
            digest.update(b"random" if given.data is None else given.data.tobytes())
        return digest.hexdigest()[:32]
