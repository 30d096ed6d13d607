//! Record locks, which tell who is alive and under which PID.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

fn control(file: &File, command: i32, kind: i32, byte: u64) -> io::Result<libc::flock> {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: every command used here takes one flock, which outlives the call.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1 {
        let cause = io::Error::last_os_error();
        if cause.kind() != io::ErrorKind::Interrupted {
            return Err(cause);
        }
    }
    Ok(lock)
}

/// The lock is the process's: a fork does not pass it on, and an exec or a death ends it.
pub fn try_lock(file: &File, byte: u64) -> bool {
    control(file, libc::F_SETLK, libc::F_WRLCK, byte).is_ok()
}

pub fn with_lock<T>(file: &File, byte: u64, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    control(file, libc::F_SETLKW, libc::F_WRLCK, byte)?;
    let result = work();
    control(file, libc::F_SETLK, libc::F_UNLCK, byte).and(result)
}

/// The PID that holds the lock as the caller's namespace knows it, which is 0 if it does not.
pub fn holder(file: &File, byte: u64) -> io::Result<Option<u32>> {
    // Unlike F_GETLK, this sees the caller's own lock too.
    let lock = control(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)?;
    Ok((i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid.max(0).unsigned_abs()))
}
