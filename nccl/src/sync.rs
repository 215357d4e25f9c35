//! Locking that never panics.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`. None of ours is left half-updated by a panic, and destructors must not panic.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
