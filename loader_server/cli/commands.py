"""Each command's options, as `flags.parse` gives them. Those of `serve` are `ServeOptions`."""

from dataclasses import dataclass
from pathlib import Path

from loader_server.service.options import DataOptions, ServeOptions


@dataclass(frozen=True)
class BuildOptions:
    data: DataOptions
    ray: str | None = None


@dataclass(frozen=True)
class CheckOptions:
    data: DataOptions
    json: bool


@dataclass(frozen=True)
class PreviewOptions:
    data: DataOptions
    plugins: tuple[str, ...]
    out: Path
    pipeline: str | None


@dataclass(frozen=True)
class StatusOptions:
    address: str | None
    keys: Path | None
    json: bool


@dataclass(frozen=True)
class StopOptions:
    address: str | None


@dataclass(frozen=True)
class CleanOptions:
    all: bool


@dataclass(frozen=True)
class CompileOptions:
    workers: int | None


@dataclass(frozen=True)
class KeygenOptions:
    folder: Path


CommandOptions = (
    ServeOptions
    | BuildOptions
    | CheckOptions
    | PreviewOptions
    | StatusOptions
    | StopOptions
    | CleanOptions
    | CompileOptions
    | KeygenOptions
)
