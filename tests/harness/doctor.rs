//! `gridlb doctor`, and what it must have found.

use api::{Check, Checkup, Finding, Severity};

use super::Site;

#[derive(Debug)]
pub struct Examined(pub Checkup);

impl Site {
    /// Also checks that the exit code agrees with the findings.
    #[track_caller]
    pub fn doctor(&self, options: &[&str]) -> Examined {
        let ran = self.run(&[&["doctor", "--json"], options].concat());
        let checkup: Checkup = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:#?}"));
        let fails = checkup.findings.iter().any(|finding| finding.severity == Severity::Problem);
        assert_eq!((ran.code, checkup.ok), (Some(fails.into()), !fails), "{ran:#?}");
        Examined(checkup)
    }
}

impl Examined {
    /// A finding of this kind, whose summary and fix hold all these phrases between them.
    pub fn find(&self, severity: Severity, check: Check, phrases: &[&str]) -> Option<&Finding> {
        self.0.findings.iter().find(|finding| {
            let text = format!("{} {}", finding.summary, finding.fix.as_deref().unwrap_or_default());
            (finding.severity, finding.check) == (severity, check)
                && phrases.iter().all(|phrase| text.contains(phrase))
        })
    }

    #[track_caller]
    pub fn has(&self, severity: Severity, check: Check, phrases: &[&str]) -> &Self {
        assert!(
            self.find(severity, check, phrases).is_some(),
            "no {severity:?} {check:?} {phrases:?}: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn has_problems(&self, checks: &[Check]) -> &Self {
        let problems = self.0.findings.iter().filter(|finding| finding.severity == Severity::Problem);
        assert!(
            problems.map(|finding| &finding.check).eq(checks),
            "expected problems with {checks:?}: {self:#?}"
        );
        self
    }
}
