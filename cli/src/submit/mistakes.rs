//! Points out what the user probably did not mean in the way that they gave a script.

use std::path::Path;

use super::JobArgs;

/// A script with one of these extensions is not for a shell.
const OTHER_LANGUAGES: [&str; 6] = ["py", "r", "jl", "pl", "rb", "js"];

/// Returns a notice for each likely mistake. `args` are the words after the script's path.
pub fn likely_mistakes(path: &str, text: &str, args: &[String]) -> Vec<String> {
    let mut notices = Vec::new();
    let submit = <JobArgs as clap::Args>::augment_args(clap::Command::new("submit"));
    let is_our_option = |arg: &&String| {
        let name = arg.strip_prefix("--").and_then(|rest| rest.split('=').next());
        name.is_some() && submit.get_arguments().any(|option| option.get_long() == name)
    };
    if let Some(arg) = args.iter().find(is_our_option) {
        notices.push(format!(
            "{arg} comes after {path}, so it goes to the script: put it first if it is for gridlb"
        ));
    }
    let extension = Path::new(path).extension().unwrap_or_default();
    if OTHER_LANGUAGES.iter().any(|other| extension.eq_ignore_ascii_case(other)) && !text.starts_with("#!") {
        notices.push(format!(
            "{path} has no #! line, so /bin/sh runs it: add one, such as #!/usr/bin/env python3"
        ));
    }
    notices
}
