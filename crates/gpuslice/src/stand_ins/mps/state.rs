//! What the MPS daemon knows, and its answer to each command.

use std::time::{Duration, Instant};

use gpuslice_sim::mps::{Terms, percentage, size};

const GIB: u64 = 1 << 30;

pub struct State {
    /// The server has no process of its own, and goes by the daemon's PID.
    pid: u32,
    defaults: Terms,
    /// The first client starts it, with the defaults of that moment. Later ones do not reach it.
    server: Option<Terms>,
    /// By PID, which is 0 for one outside the daemon's namespace.
    clients: Vec<u32>,
    pub quitting: bool,
    /// When to stop waiting for the clients.
    pub deadline: Option<Instant>,
}

impl State {
    pub fn new(pid: u32, defaults: Terms) -> Self {
        Self { pid, defaults, server: None, clients: Vec::new(), quitting: false, deadline: None }
    }

    /// None once the daemon was told to quit.
    pub fn join(&mut self, pid: u32) -> Option<Terms> {
        if self.quitting {
            return None;
        }
        self.clients.push(pid);
        Some(self.server.get_or_insert_with(|| self.defaults.clone()).clone())
    }

    pub fn leave(&mut self, pid: u32) {
        if let Some(at) = self.clients.iter().position(|it| *it == pid) {
            self.clients.remove(at);
        }
    }

    pub fn is_done(&self) -> bool {
        self.quitting && self.clients.is_empty()
    }

    /// The lines to print, or why the command is refused.
    pub fn obey(&mut self, command: &str, now: Instant) -> Result<Vec<String>, &'static str> {
        let (no_device, bad_value) = ("Invalid device", "Invalid value");
        let server = self.server.as_ref().map(|_| self.pid.to_string());
        Ok(match command.split_whitespace().collect::<Vec<_>>()[..] {
            [] => Vec::new(),
            ["get_default_active_thread_percentage"] => {
                vec![format!("{:.1}", self.defaults.thread_percent)]
            }
            ["set_default_active_thread_percentage", percent] => {
                self.defaults.thread_percent = percentage(percent).ok_or(bad_value)?;
                vec![format!("{:.1}", self.defaults.thread_percent)]
            }
            ["get_default_device_pinned_mem_limit", device] => {
                // The real one rounds down like this too, so a limit cannot be read back exactly.
                vec![match self.defaults.limit(device).ok_or(no_device)?.unwrap_or(0) {
                    bytes @ GIB.. => format!("{}G", bytes / GIB),
                    bytes => format!("{}M", bytes >> 20),
                }]
            }
            ["set_default_device_pinned_mem_limit", device, limit] => {
                *self.defaults.limit(device).ok_or(no_device)? =
                    Some(size(limit).ok_or(bad_value)?);
                Vec::new()
            }
            ["get_server_list"] => server.into_iter().collect(),
            ["get_client_list", pid] => {
                server.filter(|server| server == pid).ok_or("Server not found")?;
                self.clients.iter().map(u32::to_string).collect()
            }
            ["quit"] => {
                self.quitting = true;
                Vec::new()
            }
            ["quit", "-t", seconds] => {
                let seconds: u32 = seconds.parse().map_err(|_| bad_value)?;
                (self.quitting, self.deadline) =
                    (true, now.checked_add(Duration::from_secs(seconds.into())));
                Vec::new()
            }
            _ => return Err("Invalid command"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state() -> State {
        State::new(7, "100 GPU-a= GPU-b=".parse().unwrap())
    }

    #[test]
    fn malformed_commands_are_refused() {
        for command in [
            "set_default_active_thread_percentage 0",
            "set_default_active_thread_percentage 25%",
            "set_default_active_thread_percentage 101",
            "set_default_device_pinned_mem_limit 2 1G",
            "set_default_device_pinned_mem_limit 0 1024",
            "set_default_device_pinned_mem_limit 0 1.5G",
            "set_default_device_pinned_mem_limit 0 99999999999999G",
            "get_client_list 7",
            "quit now",
        ] {
            assert!(state().obey(command, Instant::now()).is_err(), "{command}");
        }
    }

    #[test]
    fn a_running_server_keeps_its_terms_and_quitting_waits_for_its_clients() {
        let (mut state, now) = (state(), Instant::now());
        state.obey("set_default_device_pinned_mem_limit GPU-b 3840M", now).unwrap();
        assert_eq!(state.obey("get_default_device_pinned_mem_limit 1", now).unwrap(), ["3G"]);
        let terms = state.join(41);
        state.obey("set_default_active_thread_percentage 10", now).unwrap();
        assert_eq!(state.join(42), terms);
        assert_eq!(state.obey("get_client_list 7", now).unwrap(), ["41", "42"]);
        state.obey("quit", now).unwrap();
        state.leave(41);
        assert!(state.join(43).is_none() && !state.is_done());
        state.leave(42);
        assert!(state.is_done());
    }
}
