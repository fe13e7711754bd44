"""What was measured on a card, kept so that later starts need not measure again and make the same choice."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from binac_fast.engine.self_check.inputs import Workload
from binac_fast.errors import UserError, first_line
from binac_fast.model.runtime import Runtime
from binac_kernels.attention.tiles import chip


class Record(BaseModel):
    key: str  # the card, the versions and the shapes that it holds for
    tiles: dict[str, NonNegativeInt] = {}  # each kernel's fastest candidate, once they have been timed
    cheap_rows: PositiveInt | None = None  # as in `Runtime`, once passes have been timed
    crashed: list[str] = []  # variants after which the GPU could not go on

    @classmethod
    def find(cls, work: Workload, runtime: Runtime, earlier: Path | None = None) -> "Record":
        """Return the record in the file `earlier`, else the cached one, else an empty one. Its key must match."""
        record = cls(key=_key(work, runtime))
        stored = []
        for path in filter(None, (record.path, earlier)):
            with suppress(OSError, ValueError):
                stored.append(cls.model_validate_json(path.read_bytes()))
        for other in stored:
            if other.key == record.key:
                record = other.model_copy(update={"crashed": sorted({*record.crashed, *other.crashed})})
        return record

    @property
    def path(self) -> Path:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  (it never raises)
        folder = os.environ.get("BINAC_CACHE") or Path(cache, "binac-fast")
        return Path(folder, f"kernels-{xxhash.xxh3_64_hexdigest(self.key.encode())}.json")

    def save(self) -> None:
        with suppress(OSError):  # without a cache, the next start measures again
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(self.model_dump_json(indent=1))

    @contextmanager
    def trying(self, op: str, variant: str) -> Iterator[None]:
        """Record a variant that crashes the GPU. This process cannot use it again, so the next start falls back."""
        if (label := f"{op} on {variant}") in self.crashed:
            raise RuntimeError(f"it crashed the GPU at an earlier start, as {self.path} records")
        try:
            yield
        except Exception as error:
            if not _answers():
                self.crashed.append(label)
                self.save()
                raise UserError(
                    f"{label} crashed the GPU ({first_line(error)}); start again, and the next variant is taken"
                ) from error
            raise


def versions(*packages: str) -> str:
    """List the versions of those packages that are installed."""
    found = []
    for name in packages:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def _answers() -> bool:
    try:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _key(work: Workload, runtime: Runtime) -> str:
    device, spec = runtime.device, work.spec
    card = f"{torch.cuda.get_device_name(device)} × {chip(device).multiprocessors}" if device.type == "cuda" else "CPU"
    shapes = [type(spec).__name__, f"{spec.weight_bytes(runtime)} bytes", f"head {spec.vocabulary} × {spec.hidden}"]
    shapes += [*map(str, dict.fromkeys([*spec.attentions, *spec.recurrent])), f"rank {work.rank}"]
    use = [str(runtime.dtype), runtime.backend, "training" if runtime.trains else "inference"]
    return ", ".join([card, versions("binac-fast", "torch", "triton"), *shapes, *use])
