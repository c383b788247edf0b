//! SCRAM-SHA-256 (RFC 5802 and 7677), with and without channel binding: the server's side, and
//! that of a client which has a key in place of the password.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Buf;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256 as PLAIN, SCRAM_SHA_256_PLUS as PLUS};
use ring::{digest, hmac};
use subtle::ConstantTimeEq;

use super::ProtocolError;
use super::frame::split_string;

const MALFORMED: ProtocolError = ProtocolError::Malformed("SCRAM message");

/// A password's stored form. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    iterations: u32,
    salt: String,
    stored_key: [u8; 32],
    server_key: [u8; 32],
}

impl Verifier {
    /// Parses `rolpassword`, unless that is an MD5 hash.
    pub fn parse(stored: &[u8]) -> Option<Self> {
        let stored = str::from_utf8(stored)
            .ok()?
            .strip_prefix("SCRAM-SHA-256$")?;
        let (cost, keys) = stored.split_once('$')?;
        let (iterations, salt) = cost.split_once(':')?;
        let (stored_key, server_key) = keys.split_once(':')?;
        let key = |text| BASE64.decode(text).ok()?.try_into().ok();
        Some(Self {
            iterations: iterations.parse().ok()?,
            salt: salt.to_owned(),
            stored_key: key(stored_key)?,
            server_key: key(server_key)?,
        })
    }

    pub fn of_password(password: &[u8]) -> Option<Self> {
        Self::parse(postgres_protocol::password::scram_sha_256(password).as_bytes())
    }

    /// Returns whether a client with this password would be let in.
    pub fn matches(&self, password: &[u8]) -> bool {
        let exchange = || {
            let mut client = ScramSha256::new(password, ChannelBinding::unsupported());
            let length = u32::try_from(client.message().len()).ok()?.to_be_bytes();
            let first = [PLAIN.as_bytes(), b"\0", &length, client.message()].concat();
            let server = Exchange::begin(self.clone(), None, b"local", &first).ok()?;
            client.update(server.challenge().as_bytes()).ok()?;
            server.finish(client.message()).ok()?
        };
        exchange().is_some()
    }

    /// Returns a verifier that no password matches, and that looks real to whoever lacks `secret`.
    pub fn decoy(secret: &[u8], user: &[u8]) -> Self {
        Self {
            iterations: 4096,
            salt: BASE64.encode(&sign(secret, user).as_ref()[..16]),
            stored_key: [0; 32],
            server_key: [0; 32],
        }
    }

    /// Returns the server's last message.
    fn signature(&self, transcript: &str) -> String {
        let signature = sign(&self.server_key, transcript.as_bytes());
        format!("v={}", BASE64.encode(signature))
    }
}

/// An exchange in which the server has answered the client's first message.
pub struct Exchange {
    verifier: Verifier,
    /// How the client's last message must begin: with the channel binding and the nonce.
    expected: String,
    client_first: String,
    server_first: String,
}

impl Exchange {
    /// Returns the mechanisms to offer on a channel whose `tls::end_point` is `binding`.
    pub fn mechanisms(binding: Option<&[u8]>) -> &'static [&'static str] {
        if binding.is_some() {
            &[PLUS, PLAIN]
        } else {
            &[PLAIN]
        }
    }

    /// Reads the body of a SASLInitialResponse. `nonce` must be fresh and unpredictable.
    pub fn begin(
        verifier: Verifier,
        binding: Option<&[u8]>,
        nonce: &[u8],
        response: &[u8],
    ) -> Result<Self, ProtocolError> {
        let (mechanism, mut message) = split_string(response).ok_or(MALFORMED)?;
        if message.try_get_u32()? as usize != message.len() {
            return Err(MALFORMED);
        }
        let message = str::from_utf8(message).map_err(|_| MALFORMED)?;
        let (flag, client_first) = message.split_once(",,").ok_or(MALFORMED)?;
        let bound = match (str::from_utf8(mechanism), flag, binding) {
            (Ok(PLUS), "p=tls-server-end-point", Some(binding)) => binding,
            // "y" says that binding was not offered. If it was, someone removed the offer.
            (Ok(PLAIN), "n", _) | (Ok(PLAIN), "y", None) => &[],
            _ => return Err(ProtocolError::Malformed("choice of SCRAM channel binding")),
        };
        // The user is the one in the startup packet, whatever is named here.
        let mut attributes = client_first.split(',');
        let mut attribute = |key| attributes.next()?.strip_prefix(key);
        let client_nonce = attribute("n=").and(attribute("r=")).ok_or(MALFORMED)?;

        let nonce = format!("{client_nonce}{}", BASE64.encode(nonce));
        let channel = BASE64.encode([flag.as_bytes(), b",,", bound].concat());
        Ok(Self {
            expected: format!("c={channel},r={nonce},"),
            client_first: client_first.to_owned(),
            server_first: format!("r={nonce},s={},i={}", verifier.salt, verifier.iterations),
            verifier,
        })
    }

    pub fn challenge(&self) -> &str {
        &self.server_first
    }

    /// Reads the body of a SASLResponse. If the proof is right, returns the server's last message
    /// and the key that the proof has revealed.
    pub fn finish(self, response: &[u8]) -> Result<Option<(String, ClientKey)>, ProtocolError> {
        let message = str::from_utf8(response).map_err(|_| MALFORMED)?;
        if !message.starts_with(&self.expected) {
            return Err(ProtocolError::Malformed("SCRAM nonce or channel binding"));
        }
        let (client_final, proof) = message.rsplit_once(",p=").ok_or(MALFORMED)?;
        let proof = BASE64.decode(proof).map_err(|_| MALFORMED)?;
        let mut client_key: [u8; 32] = proof.try_into().map_err(|_| MALFORMED)?;

        let transcript = format!("{},{},{client_final}", self.client_first, self.server_first);
        let mask = sign(&self.verifier.stored_key, transcript.as_bytes());
        (client_key.iter_mut().zip(mask.as_ref())).for_each(|(byte, mask)| *byte ^= mask);
        let stored_key = digest::digest(&digest::SHA256, &client_key);
        let right: bool = stored_key.as_ref().ct_eq(&self.verifier.stored_key).into();
        let signature = self.verifier.signature(&transcript);
        let key = ClientKey {
            key: client_key,
            verifier: self.verifier,
        };
        Ok(right.then_some((signature, key)))
    }
}

/// The key that logs a role in to any server with the same verifier. It has no `Debug`.
#[derive(Clone)]
pub struct ClientKey {
    key: [u8; 32],
    verifier: Verifier,
}

/// The client's side of an exchange.
pub struct ClientExchange<'a> {
    key: &'a ClientKey,
    /// The GS2 header, with which the first message begins.
    header: &'static str,
    binding: Vec<u8>,
    nonce: String,
}

impl<'a> ClientExchange<'a> {
    /// `binding` is used if the mechanism is `plus`. `nonce` must be fresh and unpredictable.
    pub fn new(key: &'a ClientKey, plus: bool, binding: Option<Vec<u8>>, nonce: &[u8]) -> Self {
        let (header, binding) = match binding {
            Some(binding) if plus => ("p=tls-server-end-point,,", binding),
            Some(_) => ("y,,", Vec::new()),
            None => ("n,,", Vec::new()),
        };
        Self {
            key,
            header,
            binding,
            nonce: BASE64.encode(nonce),
        }
    }

    pub fn first_message(&self) -> String {
        format!("{}n=,r={}", self.header, self.nonce)
    }

    /// Returns the client's last message and the signature that the server must answer with, or
    /// `None` if the challenge is made from another verifier.
    pub fn answer(self, challenge: &[u8]) -> Result<Option<(String, String)>, ProtocolError> {
        let ClientKey { key, verifier } = self.key;
        let challenge = str::from_utf8(challenge).map_err(|_| MALFORMED)?;
        let (nonce, cost) = challenge.split_once(',').ok_or(MALFORMED)?;
        if !nonce.starts_with(&format!("r={}", self.nonce)) {
            return Err(MALFORMED);
        }
        if cost != format!("s={},i={}", verifier.salt, verifier.iterations) {
            return Ok(None);
        }
        let channel = [self.header.as_bytes(), &self.binding].concat();
        let last = format!("c={},{nonce}", BASE64.encode(channel));
        let transcript = format!("n=,r={},{challenge},{last}", self.nonce);
        let mask = sign(&verifier.stored_key, transcript.as_bytes());
        let proof: Vec<_> = key.iter().zip(mask.as_ref()).map(|(a, b)| a ^ b).collect();
        let last = format!("{last},p={}", BASE64.encode(proof));
        Ok(Some((last, verifier.signature(&transcript))))
    }
}

/// Returns unpredictable bytes, for a nonce or a secret.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| std::io::Error::other(cause.to_string()))?;
    Ok(bytes)
}

fn sign(key: &[u8], data: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), data)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether rust-postgres's client gets in with the password "docket".
    fn log_in(
        verifier: &Verifier,
        offered: Option<&[u8]>,
        (mechanism, seen): (&str, ChannelBinding),
    ) -> Result<bool, ProtocolError> {
        let mut client = ScramSha256::new(b"docket", seen);
        let size = (client.message().len() as u32).to_be_bytes();
        let response = [mechanism.as_bytes(), &[0], &size, client.message()].concat();
        let exchange = Exchange::begin(verifier.clone(), offered, b"nonce", &response)?;
        client.update(exchange.challenge().as_bytes()).unwrap();
        let last = exchange.finish(client.message())?;
        Ok(last.is_some_and(|(last, _)| client.finish(last.as_bytes()).is_ok()))
    }

    #[test]
    fn only_the_right_password_gets_in() {
        let attempt = |verifier| log_in(&verifier, None, (PLAIN, ChannelBinding::unrequested()));
        assert_eq!(attempt(Verifier::of_password(b"docket").unwrap()), Ok(true));
        assert_eq!(
            attempt(Verifier::of_password(b"Docket").unwrap()),
            Ok(false)
        );
        assert_eq!(attempt(Verifier::decoy(b"secret", b"clerk")), Ok(false));
    }

    #[test]
    fn channel_binding_notices_another_certificate_and_a_removed_offer() {
        let verifier = Verifier::of_password(b"docket").unwrap();
        let attempt = |choice| log_in(&verifier, Some(b"ours"), choice);
        let bound = |to: &str| (PLUS, ChannelBinding::tls_server_end_point(to.into()));
        assert_eq!(attempt(bound("ours")), Ok(true));
        assert_eq!(attempt((PLAIN, ChannelBinding::unsupported())), Ok(true));
        assert!(attempt(bound("theirs")).is_err());
        assert!(attempt((PLAIN, ChannelBinding::unrequested())).is_err());
    }
}
