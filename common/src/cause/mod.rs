//! The causes that sites store and send: why a task was lost, cannot start or must wait, and why cores are not held.
//!
//! A cause displays as the bare fact, and its `code` is the stable name by which programs know it. Each front end adds
//! its own advice. No cause contains one of its own type, so a peer cannot send one that is nested without end.

mod eviction;
mod hold_refusal;
mod loss;
mod start_delay;
mod start_failure;
mod text;
mod unfit;

pub use self::eviction::EvictionCause;
pub use self::hold_refusal::HoldRefusal;
pub use self::loss::LossCause;
pub use self::start_delay::StartDelay;
pub use self::start_failure::{InputFault, StartFailure, StartStep};
pub use self::text::CauseText;
pub use self::unfit::{NoSandbox, PathUse, Shortfall, UnfitCause};

/// The code of a cause that release 0.1.0 recorded as a sentence.
const TEXT_CODE: &str = "unclassified";

/// Implements serde's traits for a cause that derives them with `#[serde(remote = "Self")]`. In JSON, a string that
/// names no variant is a sentence from release 0.1.0, and is read as the variant `Text`.
macro_rules! serde_with_old_text {
    ($($cause:ident),*) => {$(
        impl serde::Serialize for $cause {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $cause::serialize(self, serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $cause {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(serde::Deserialize)]
                #[serde(untagged)]
                enum TypedOrText {
                    Typed(#[serde(deserialize_with = "typed")] $cause),
                    Text(String),
                }
                fn typed<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<$cause, D::Error> {
                    $cause::deserialize(deserializer)
                }
                if !deserializer.is_human_readable() {
                    return typed(deserializer);
                }
                Ok(match <TypedOrText as serde::Deserialize>::deserialize(deserializer)? {
                    TypedOrText::Typed(cause) => cause,
                    TypedOrText::Text(text) => Self::Text(text.into()),
                })
            }
        }
    )*};
}

serde_with_old_text!(HoldRefusal, LossCause, StartDelay, StartFailure, UnfitCause);

#[cfg(test)]
mod tests {
    use serde_json::{from_str, to_string};

    use super::*;
    use crate::message::OfferAnswer;
    use crate::{Exit, wire};

    #[test]
    fn the_sentences_of_the_first_release_are_read_as_text() {
        let lost: Exit = from_str(r#"{"Lost":"Slurm stopped it"}"#).unwrap();
        assert_eq!(lost, Exit::lost(LossCause::Text("Slurm stopped it".into())));
        let unstarted: Exit = from_str(r#"{"NotStarted":"why"}"#).unwrap();
        assert_eq!(unstarted, Exit::not_started(StartFailure::Text("why".into())));
        let answer: OfferAnswer = from_str(r#"{"Unfit":"why"}"#).unwrap();
        assert_eq!(answer, OfferAnswer::Unfit(UnfitCause::Text("why".into())));
        assert_eq!(from_str::<StartDelay>(r#""why""#).unwrap(), StartDelay::Text("why".into()));
        assert_eq!(from_str::<HoldRefusal>(r#""why""#).unwrap(), HoldRefusal::Text("why".into()));
    }

    #[test]
    fn a_cause_comes_back_the_same_from_json_and_from_the_wire() {
        let missing = UnfitCause::PathMissing { path: "/bin/tool".into() };
        let step = StartStep::WriteOutput { channel: crate::Channel::Stderr, path: "log".into() };
        for exit in [
            Exit::Evicted(EvictionCause::DiskShare),
            Exit::lost(LossCause::KeeperDied),
            Exit::lost(LossCause::Text("why".into())),
            Exit::not_started(UnfitCause::MalformedOffer),
            Exit::not_started(StartFailure::NoSiteLeft { site: "b".into(), cause: missing }),
            Exit::not_started(StartFailure::StepFailed { step, error: "no".into() }),
            Exit::not_started(StartFailure::ParentResultsDisplaced { parent: crate::JobNo(7) }),
        ] {
            assert_eq!(from_str::<Exit>(&to_string(&exit).unwrap()).unwrap(), exit);
            assert_eq!(wire::decode::<Exit>(&wire::encode(&exit)).unwrap(), exit);
        }
    }

    #[test]
    fn long_text_from_a_peer_is_cut_between_characters() {
        let sent = wire::encode(&"€".repeat(text::MAX_BYTES));
        let kept = wire::decode::<CauseText>(&sent).unwrap();
        assert_eq!(kept.to_string(), "€".repeat(text::MAX_BYTES / 3));
    }

    #[test]
    fn an_exit_takes_two_words_whatever_its_cause() {
        assert_eq!(size_of::<Exit>(), 16);
    }
}
