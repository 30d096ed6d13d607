//! Whether a tenant may launch work on a device: a word of its settings.

/// A closed gate opens by itself after this many microseconds, unless the agent closes it again.
pub const CLOSED_FOR: u64 = 500_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    /// Launches go straight on, and the agent is not told.
    #[default]
    Free,
    /// They go on while little is queued, and the agent is told when work starts and stops.
    Paced,
    Closed,
}

impl Gate {
    /// Every change alters the low half, which is what a futex watches.
    pub fn to_word(self, now: u64) -> u64 {
        match self {
            Self::Free => 0,
            Self::Paced => 1,
            Self::Closed => (now + CLOSED_FOR) << 2 | 2,
        }
    }

    pub fn from_word(word: u64, now: u64) -> Self {
        match word & 3 {
            0 => Self::Free,
            2 if (now..=now + 2 * CLOSED_FOR).contains(&(word >> 2)) => Self::Closed,
            _ => Self::Paced,
        }
    }
}
