//! The completion script, in a real bash.
#![cfg(test)]

use std::process::Command;

/// What bash offers for the last word of a line.
fn offered(line: &str) -> String {
    let press_tab = r#"
        source <("$0" completions bash)
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _gpuslice "$1" "${@: -1}" "${@: -2:1}"
        echo -n "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", press_tab, env!("CARGO_BIN_EXE_gpuslice")]).args(line.split(' '));
    String::from_utf8(bash.output().unwrap().stdout).unwrap()
}

#[test]
fn commands_flags_and_values_are_offered_and_hidden_commands_are_not() {
    assert_eq!(offered("gpuslice sim"), "sim simctl");
    assert_eq!(offered("gpuslice check-gpu --py"), "--python");
    assert_eq!(offered("gpuslice top --sort m"), "memory");
}
