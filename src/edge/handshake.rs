//! How both ends prove that they hold the key, and agree on fresh keys for one link.
//!
//! ```text
//! waltee                          edge
//!   greeting, Noise message 1  ─▶
//!                              ◀─  greeting, Noise message 2
//!   Open                       ─▶
//! ```
//!
//! The first message could be a recording. `Open` cannot, since its key depends on the edge's
//! answer, so the edge believes nothing before it.

use anyhow::{Result, anyhow, bail, ensure};
use snow::{Builder, HandshakeState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::EdgeKey;
use super::frames::{FrameKind, Link};
use crate::wire::Socket;

/// The ephemeral keys keep recorded traffic secret even if the key file is stolen later.
const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// A name and the link's version. It is Noise's prologue too, so it cannot be changed on the way.
const GREETING: [u8; 12] = *b"waltee-edge\x01";
/// A public key and a tag.
const MESSAGE: usize = 32 + 16;

/// Performs the handshake at the central end, and sends `request` in its `Open`.
pub async fn initiate(mut socket: Box<dyn Socket>, key: &EdgeKey, request: &[u8]) -> Result<Link> {
    let mut noise = builder(key)?.build_initiator()?;
    socket.write_all(&next_message(&mut noise)?).await?;
    let (mut greeting, mut message) = ([0; GREETING.len()], [0; MESSAGE]);
    let greeted = socket.read_exact(&mut greeting).await.is_ok();
    match version(&greeting).filter(|_| greeted) {
        Some(_) if greeting == GREETING => {}
        Some(other) => bail!("the edge speaks {}", mismatch(other)),
        None => bail!("no edge answers there; check that it is the port of waltee edge --listen"),
    }
    let answered = socket.read_exact(&mut message).await.is_ok();
    ensure!(
        answered && noise.read_message(&message, &mut []).is_ok(),
        "the edge holds another key; edge_key_file must be a copy of its --key-file"
    );
    let mut link = Link::new(socket, noise.into_stateless_transport_mode()?);
    link.sender.send(FrameKind::Open, request).await?;
    Ok(link)
}

/// Performs the handshake at the edge, and returns the centre's request too.
/// A peer without the key gets the greeting at most.
pub async fn respond(mut socket: Box<dyn Socket>, key: &EdgeKey) -> Result<(Link, Vec<u8>)> {
    let not_waltee = || anyhow!("it is not a waltee with this edge in its configuration");
    let (mut greeting, mut message) = ([0; GREETING.len()], [0; MESSAGE]);
    // In two steps, since a PostgreSQL client sends eight bytes and waits.
    let (start, rest) = greeting.split_at_mut(8);
    socket.read_exact(start).await.map_err(|_| not_waltee())?;
    ensure!(GREETING.starts_with(start), not_waltee());
    socket.read_exact(rest).await?;
    let version = version(&greeting).ok_or_else(not_waltee)?;
    socket.read_exact(&mut message).await?;

    let mut noise = builder(key)?.build_responder()?;
    if greeting != GREETING || noise.read_message(&message, &mut []).is_err() {
        socket.write_all(&GREETING).await?;
        ensure!(greeting == GREETING, "it speaks {}", mismatch(version));
        bail!("it holds another key");
    }
    socket.write_all(&next_message(&mut noise)?).await?;
    let mut link = Link::new(socket, noise.into_stateless_transport_mode()?);
    let Ok((FrameKind::Open, request)) = link.receiver.next().await else {
        bail!("it did not finish the handshake");
    };
    let request = request.to_vec();
    Ok((link, request))
}

fn builder(key: &EdgeKey) -> Result<Builder<'_>> {
    let builder = Builder::new(PROTOCOL.parse()?);
    Ok(builder.prologue(&GREETING)?.psk(0, &key.0)?)
}

/// Returns the greeting, and this end's message.
fn next_message(noise: &mut HandshakeState) -> Result<Vec<u8>> {
    let mut message = [0; MESSAGE];
    noise.write_message(&[], &mut message)?;
    Ok([&GREETING[..], &message].concat())
}

fn version(greeting: &[u8; GREETING.len()]) -> Option<u8> {
    let [name @ .., version] = greeting;
    GREETING.starts_with(name).then_some(*version)
}

fn mismatch(theirs: u8) -> String {
    let [.., ours] = GREETING;
    format!(
        "version {theirs} of the link, and this waltee {ours}; run the same release at both ends"
    )
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    const KEY: EdgeKey = EdgeKey([1; 32]);

    fn refusal_text<T>(outcome: Result<T>) -> String {
        outcome.map(drop).unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_recorded_handshake_is_of_no_use() {
        let mut noise = builder(&KEY).unwrap().build_initiator().unwrap();
        let first = next_message(&mut noise).unwrap();
        let mut recorded = Vec::new();
        for genuine in [true, false] {
            let (mut near, far) = duplex(1024);
            let edge = tokio::spawn(respond(Box::new(far), &KEY));
            near.write_all(&first).await.unwrap();
            let mut answer = [0; GREETING.len() + MESSAGE];
            near.read_exact(&mut answer).await.unwrap();
            if genuine {
                let spare = builder(&KEY).unwrap().build_initiator().unwrap();
                let mut noise = std::mem::replace(&mut noise, spare);
                noise
                    .read_message(&answer[GREETING.len()..], &mut [])
                    .unwrap();
                let (tap, mut tapped) = duplex(1024);
                let keys = noise.into_stateless_transport_mode().unwrap();
                (Link::new(Box::new(tap), keys)
                    .sender
                    .send(FrameKind::Open, &[])
                    .await)
                    .unwrap();
                tapped.read_to_end(&mut recorded).await.unwrap();
            }
            near.write_all(&recorded).await.unwrap();
            assert_eq!(edge.await.unwrap().is_ok(), genuine);
        }
    }

    #[tokio::test]
    async fn an_edge_must_prove_the_key_and_speak_this_version() {
        for (greeting, expected) in [
            (&GREETING, "another key"),
            (
                b"waltee-edge\x02",
                "version 2 of the link, and this waltee 1",
            ),
            (b"HTTP/1.1 400", "no edge answers"),
        ] {
            let (near, mut far) = duplex(1024);
            let answer = [&greeting[..], &[9; MESSAGE]].concat();
            far.write_all(&answer).await.unwrap();
            let refusal_text = refusal_text(initiate(Box::new(near), &KEY, &[]).await);
            assert!(refusal_text.contains(expected), "{refusal_text}");
        }
    }

    #[tokio::test]
    async fn a_peer_of_another_version_learns_the_edges() {
        let (mut near, far) = duplex(1024);
        let opening = [&b"waltee-edge\x02"[..], &[9; MESSAGE]].concat();
        near.write_all(&opening).await.unwrap();
        assert!(refusal_text(respond(Box::new(far), &KEY).await).contains("version 2"));
        let mut answer = Vec::new();
        near.read_to_end(&mut answer).await.unwrap();
        assert_eq!(answer, GREETING);
    }
}
