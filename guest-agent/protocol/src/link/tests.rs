use super::*;

type TextLink = Link<String, String>;

/// Moves up to `limit` bytes, and returns the messages that they completed.
fn transfer(from: &mut TextLink, to: &mut TextLink, limit: usize) -> Vec<String> {
    let count = from.output().len().min(limit);
    to.feed(&from.output()[..count]);
    from.mark_written(count);
    let mut messages = Vec::new();
    while let Some(incoming) = to.receive().unwrap() {
        match incoming {
            Incoming::Greeting { session } if !to.connection.we_greeted => to.greet(session),
            Incoming::Greeting { .. } => {}
            Incoming::Message(message) => messages.push(message),
        }
    }
    messages
}

fn connected() -> (TextLink, TextLink) {
    let (mut host, mut guest) = (Link::new(1 << 20), Link::new(1 << 20));
    host.greet(7);
    transfer(&mut host, &mut guest, usize::MAX);
    transfer(&mut guest, &mut host, usize::MAX);
    (host, guest)
}

fn reset(host: &mut TextLink, guest: &mut TextLink, session: u64) {
    host.disconnect();
    guest.disconnect();
    host.greet(session);
}

#[test]
fn a_reset_at_any_byte_loses_and_repeats_nothing() {
    let words = ["one", "two", "three"].map(String::from);
    for cut in 0..80 {
        let (mut host, mut guest) = connected();
        words.iter().for_each(|word| host.send(word));
        words.iter().for_each(|word| guest.send(word));
        let mut at_guest = transfer(&mut host, &mut guest, cut);
        let mut at_host = transfer(&mut guest, &mut host, 80 - cut);

        reset(&mut host, &mut guest, 7);
        at_guest.extend(transfer(&mut host, &mut guest, usize::MAX));
        at_host.extend(transfer(&mut guest, &mut host, usize::MAX));
        assert_eq!(at_guest, words, "cut at {cut}");
        assert_eq!(at_host, words, "cut at {cut}");
    }
}

#[test]
fn a_new_session_sees_nothing_of_the_old_one() {
    let (mut source, mut guest) = connected();
    source.send(&"for the source".into());
    transfer(&mut source, &mut guest, usize::MAX);
    guest.send(&"the source's secret".into());

    let mut child = Link::new(1 << 20);
    reset(&mut child, &mut guest, 8);
    child.send(&"renew".into());
    assert_eq!(transfer(&mut child, &mut guest, usize::MAX), ["renew"]);
    guest.send(&"done".into());
    assert_eq!(transfer(&mut guest, &mut child, usize::MAX), ["done"]);
}

#[test]
fn a_one_way_stream_is_acknowledged() {
    let (mut host, mut guest) = connected();
    for _ in 0..1000 {
        guest.send(&"x".repeat(1000));
        transfer(&mut guest, &mut host, usize::MAX);
        transfer(&mut host, &mut guest, usize::MAX);
    }
    assert!(guest.unacknowledged.len() < 70, "{} frames held", guest.unacknowledged.len());
}

#[test]
fn a_bad_greeting_is_refused() {
    let refusal = |bytes: &[u8]| {
        let mut link = TextLink::new(64);
        link.feed(bytes);
        link.receive().unwrap_err()
    };
    assert_eq!(refusal(b"GET / HTTP/1.1\r\n"), LinkError::Magic);
    assert_eq!(refusal(b"WFRK\x09\0\0\0........"), LinkError::Version(9));
}

#[test]
fn a_bad_frame_is_refused() {
    let refusal = |length: u32, sequence: u64, payload: &[u8]| {
        let (mut host, _) = connected();
        host.feed(&[&length.to_le_bytes()[..], &sequence.to_le_bytes(), &[0; 8], payload].concat());
        host.receive().unwrap_err()
    };
    let length = u32::MAX as usize;
    assert_eq!(refusal(u32::MAX, 1, b""), LinkError::TooLarge { length, limit: 1 << 20 });
    assert_eq!(refusal(1, 5, b"\0"), LinkError::Gap { expected: 1, found: 5 });
    assert!(matches!(refusal(2, 1, b"\x09a"), LinkError::Malformed(_)));
}

#[test]
fn buffers_stay_large_only_while_frames_are() {
    let (mut host, mut guest) = connected();
    for (length, is_large) in [(LARGE_FRAME_BYTES, true), (1, false)] {
        host.send(&"x".repeat(length));
        assert_eq!(transfer(&mut host, &mut guest, usize::MAX).len(), 1);
        for buffer in [&host.connection.output, &guest.connection.input] {
            assert_eq!(buffer.bytes.capacity() > IDLE_CAPACITY, is_large);
        }
    }
}
