//! Reads a script's `#!` line as the kernel does.

/// The interpreter of a script without such a line.
pub(crate) const SHELL: &str = "/bin/sh";

/// The interpreter, and the one argument that it may be given.
pub(crate) fn parse(text: &str) -> Option<(&str, Option<&str>)> {
    let line = text.strip_prefix("#!")?.lines().next()?.trim_matches([' ', '\t']);
    match line.split_once([' ', '\t']) {
        Some((interpreter, argument)) => Some((interpreter, Some(argument.trim_start_matches([' ', '\t'])))),
        None => (!line.is_empty()).then_some((line, None)),
    }
}

/// The name that such a line has `env` look up on the job's `PATH`.
pub(crate) fn env_name<'a>((interpreter, argument): (&str, Option<&'a str>)) -> Option<&'a str> {
    if interpreter.rsplit('/').next() != Some("env") {
        return None;
    }
    let argument = argument?;
    let name = match argument.strip_prefix("-S") {
        Some(words) => {
            words.split_whitespace().find(|word| !word.contains('=') || word.starts_with("PATH="))?
        }
        None => argument,
    };
    (!name.starts_with('-') && !name.contains([' ', '=', '/', '$', '"', '\'', '\\'])).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn all_that_follows_the_interpreter_is_one_argument() {
        assert_eq!(parse("#! /usr/bin/env  -S a b \nrest"), Some(("/usr/bin/env", Some("-S a b"))));
        assert_eq!(parse("#!/bin/sh"), Some(("/bin/sh", None)));
        assert_eq!(parse("#!\necho"), None);
        assert_eq!(parse("echo"), None);
    }
}
