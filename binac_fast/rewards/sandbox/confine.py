"""What a process gives up before it runs foreign code: files by Landlock, system calls by seccomp."""

# ruff: noqa: PTH110, PTH112

import ctypes
import errno
import os
import resource
import signal
import struct
import sys
from collections.abc import Sequence

MEMORY_BYTES = 1 << 30
FILE_BYTES = 64 << 20

_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache", "/dev/urandom")
# Absent on purpose: sockets, fork, exec, signals to others, ptrace, links, folders, and changes to a file's metadata.
_ALLOWED_CALLS = """
    read write readv writev pread64 pwrite64 lseek close dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd
    unlink unlinkat rename renameat renameat2 brk mmap munmap mremap mprotect madvise
    futex set_robust_list rseq sched_yield sched_getaffinity getpid getppid gettid getuid geteuid getgid getegid
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer pause exit exit_group
    clock_gettime clock_getres gettimeofday time nanosleep clock_nanosleep times getrusage getrandom uname sysinfo
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
"""

# From <linux/prctl.h>, <linux/landlock.h>, <linux/sched.h>, <asm-generic/ioctls.h> and <seccomp.h>.
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1
_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_FILE, _MAKE_FILE = 1 << 1, 1 << 2, 1 << 3, 1 << 5, 1 << 8
_ALL_RIGHTS = (1 << 13) - 1  # of Landlock's first version; seccomp covers what later ones added
_CLONE_THREAD, _FIONBIO, _FIOCLEX = 0x10000, 0x5421, 0x5451
_ALLOW, _ERRNO, _MASKED_EQUAL, _ALL_BITS = 0x7FFF0000, 0x50000, 7, (1 << 64) - 1

_libc = ctypes.CDLL(None, use_errno=True)


def limit(cpu_seconds: int) -> None:
    limits = {resource.RLIMIT_CPU: cpu_seconds + 1, resource.RLIMIT_FSIZE: FILE_BYTES}
    limits |= {resource.RLIMIT_NOFILE: 32, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = MEMORY_BYTES
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    for kind, value in limits.items():
        inherited = resource.getrlimit(kind)[1]
        value = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
        # A soft limit on time ends the process with SIGXCPU, which tells the supervisor why.
        resource.setrlimit(kind, (value - 1 if kind == resource.RLIMIT_CPU else value, value))


def confine(libraries: Sequence[str], scratch: str) -> None:
    """Irreversible. Afterwards the process reads only libraries and writes only files directly in `scratch`."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    seccomp = ctypes.CDLL("libseccomp.so.2")
    _checked("no_new_privs", _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked("capset", _libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))  # root keeps no privilege
    _restrict_files([*libraries, f"{sys.base_prefix}/lib", *_SYSTEM_LIBRARIES], scratch)
    _restrict_calls(seccomp)


def _checked(what: str, result: int) -> int:
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _landlock(*arguments: int | bytes) -> int:
    return _checked("Landlock", _libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _restrict_files(readable: Sequence[str], scratch: str) -> None:
    grants = dict.fromkeys(readable, _READ_FILE | _READ_DIR)
    grants[os.devnull] = _READ_FILE | _WRITE_FILE
    grants[scratch] = _READ_FILE | _READ_DIR | _WRITE_FILE | _REMOVE_FILE | _MAKE_FILE
    ruleset = _landlock(_CREATE_RULESET, struct.pack("Q", _ALL_RIGHTS), 8, 0)
    for path, rights in grants.items():
        if os.path.exists(path):
            handle = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights if os.path.isdir(path) else rights & ~_READ_DIR, handle)
            _landlock(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(handle)
    _landlock(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _restrict_calls(seccomp: ctypes.CDLL) -> None:
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(_ERRNO | errno.EPERM))

    def rule(call: str, *conditions: tuple[int, int, int], action: int = _ALLOW) -> None:
        """A condition (i, mask, value) holds when argument i & mask == value."""
        packed = b"".join(struct.pack("IIQQ", i, _MASKED_EQUAL, mask, value) for i, mask, value in conditions)
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        if number >= 0:  # else this architecture lacks the call
            _checked("seccomp", seccomp.seccomp_rule_add_array(context, action, number, len(conditions), packed))

    for call in _ALLOWED_CALLS.split():
        rule(call)
    for call, flags in (("open", 1), ("openat", 2)):
        # Before Linux 6.2 Landlock lets O_RDONLY | O_TRUNC empty any readable file.
        rule(call, (flags, os.O_TRUNC, 0))
        rule(call, (flags, os.O_ACCMODE, os.O_WRONLY))
        rule(call, (flags, os.O_ACCMODE, os.O_RDWR))
    for command in (0, 1, 2, 3, 1030):  # duplicate a descriptor or read its flags; F_SETOWN could signal others
        rule("fcntl", (1, _ALL_BITS, command))
    for request in (_FIONBIO, _FIOCLEX):
        rule("ioctl", (1, _ALL_BITS, request))
    rule("prlimit64", (0, _ALL_BITS, 0))  # its own limits, which it can only lower
    rule("clone", (0, _CLONE_THREAD, _CLONE_THREAD))
    rule("clone3", action=_ERRNO | errno.ENOSYS)  # its flags cannot be inspected; libc falls back to clone
    _checked("seccomp", seccomp.seccomp_load(context))
