//! `docs/tutorial.md`, as a newcomer types it.

use std::fs;

use crate::support::*;

const PAGE: &str = include_str!("../docs/tutorial.md");
/// The page's ports, which may be taken where the tests run.
const PORTS: [&str; 7] = ["5440", "5441", "5442", "5451", "5452", "6441", "6442"];

#[test]
fn the_commands_work_and_print_what_the_page_shows() {
    for major in majors() {
        let ports = PORTS.map(|shown| (shown, Port::reserve().unwrap()));
        let page = with_ports(&ports);
        let (mut shell, mut compared) = (Shell::start(major, "tutorial"), 0);
        for block in page.split("\n```").skip(1).step_by(2) {
            match block.split_once('\n').unwrap() {
                ("sh", commands) => drop(shell.run(commands)),
                ("console", session) => {
                    for step in format!("\n{session}").split("\n$ ").skip(1) {
                        let (command, shown) = step.split_once('\n').unwrap();
                        wait_for_output(&mut shell, command, shown);
                        compared += 1;
                    }
                }
                ("", _diagram) => {}
                (language, _) => panic!("a block of {language} would go untested"),
            }
        }
        assert_eq!(compared, page.matches("\n$ ").count());
        let left = fs::read_dir(shell.path("work")).unwrap().count();
        assert_eq!(left, 0, "the page does not clean up");
    }
}

/// Replaces whole numbers only, and none twice.
fn with_ports(ports: &[(&str, Port)]) -> String {
    let pieces = PAGE.split_inclusive(|c: char| !c.is_ascii_digit());
    let replace = |piece: &str| {
        let (digits, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
        match ports.iter().find(|(shown, _)| *shown == digits) {
            Some((_, port)) => format!("{}{rest}", port.number),
            None => piece.to_owned(),
        }
    };
    pieces.map(replace).collect()
}

/// The words of each line, with all WAL positions alike.
fn words(text: &str) -> Vec<Vec<&str>> {
    let is_hex = |digits| u32::from_str_radix(digits, 16).is_ok();
    let is_lsn = |word| str::split_once(word, '/').is_some_and(|(a, b)| is_hex(a) && is_hex(b));
    let blur = |word| if is_lsn(word) { "LSN" } else { word };
    let lines = text.trim_end().lines();
    (lines.map(|line| line.split_whitespace().map(blur).collect())).collect()
}

#[track_caller]
fn wait_for_output(shell: &mut Shell, command: &str, shown: &str) {
    wait_until(&format!("{command} to print\n{shown}"), || {
        words(&shell.run(&format!("{command} || true"))) == words(shown)
    });
}
