//! The commands that cases are made of.
//!
//! A recipe runs under `set -e`, among the inputs that `inputs.rs` lists. It must succeed, and do the same each
//! time: it prints and stores no clock, process id, account or absolute path. Recipes are combined, so each
//! writes to names of its own.

mod shell;
mod tools;

pub use shell::SHELL;
pub use tools::TOOLS;

pub struct Recipe {
    pub name: &'static str,
    pub language: Language,
    pub text: &'static str,
    pub must_be_last: bool,
    /// Why it cannot run as a guest.
    pub home_only: Option<&'static str>,
    /// Further inputs, by name and text.
    files: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    Sh,
    Bash,
    Python,
}

const fn sh(name: &'static str, text: &'static str) -> Recipe {
    Recipe { name, language: Language::Sh, text, must_be_last: false, home_only: None, files: &[] }
}

const fn bash(name: &'static str, text: &'static str) -> Recipe {
    Recipe { language: Language::Bash, ..sh(name, text) }
}

const fn python(name: &'static str, text: &'static str) -> Recipe {
    Recipe { language: Language::Python, ..sh(name, text) }
}

impl Recipe {
    /// No other recipe may follow it, since it writes to the inputs or leaves a process that prints.
    const fn last(self) -> Self {
        Self { must_be_last: true, ..self }
    }

    /// A guest's sandbox forbids it. The reason is printed in each run.
    const fn home_only(self, reason: &'static str) -> Self {
        Self { home_only: Some(reason), ..self }
    }

    const fn with(self, files: &'static [(&'static str, &'static str)]) -> Self {
        Self { files, ..self }
    }

    /// The name has a prefix, so that it hides no module of Python's.
    pub fn python_file(&self) -> String {
        format!("use_{}.py", self.name.replace(' ', "_"))
    }

    /// The lines that run it in a shell script.
    pub fn command(&self) -> String {
        match self.language {
            Language::Sh | Language::Bash => self.text.into(),
            Language::Python => format!("python3 {}", self.python_file()),
        }
    }

    /// The files that it adds to the project.
    pub fn inputs(&self) -> Vec<(String, String)> {
        let mut inputs: Vec<_> = self.files.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        if self.language == Language::Python {
            inputs.push((self.python_file(), unindent(self.text)));
        }
        inputs
    }
}

/// Python's lines are written with the indentation of the Rust around them.
fn unindent(text: &str) -> String {
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let indent = lines[0].len() - lines[0].trim_start().len();
    lines.iter().map(|line| format!("{}\n", &line[indent..])).collect()
}
