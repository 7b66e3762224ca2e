"""Shared memory without a name, so that none is ever left behind."""

import ctypes
import errno
import fcntl
import functools
import os
import tempfile

# Linux's numbers. conda's Python has neither them nor os.memfd_create, though the kernel does.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4


def _memfd() -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, "the C library has no memfd_create")
    if (descriptor := create(b"loader-server", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


@functools.cache
def can_share() -> bool:
    """Return False on other systems than Linux, and in sandboxes that forbid `memfd_create`."""
    try:
        os.close(_memfd())
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EINVAL):
            return False
        raise
    return True


def anonymous_file(size: int) -> int:
    """Return a descriptor of `size` zero bytes, which take memory only once they are written."""
    if not can_share():
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    descriptor = _memfd()
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        # A client that could shrink it could kill the workers with SIGBUS.
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
