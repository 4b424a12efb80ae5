//! Whatever the wire decoder or the token parser accepts must come back the same when written out again.

#![no_main]

use common::message::{HandoffMessage, Message};
use common::wire;
use site_agent::net::InvitationToken;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(message) = wire::decode::<Message>(bytes) {
        assert_eq!(wire::decode::<Message>(&wire::encode(&message)).ok().as_ref(), Some(&message));
        if let Message::Handoff(HandoffMessage::Offer(offer)) = message {
            let _ = offer.spec.validate();
        }
    }
    let text = String::from_utf8_lossy(bytes);
    for text in [text.to_string(), format!("gridlb1_{text}")] {
        if let Ok(token) = text.parse::<InvitationToken>() {
            assert!(token.to_string().parse::<InvitationToken>().is_ok_and(|again| again.secret == token.secret));
        }
    }
});
