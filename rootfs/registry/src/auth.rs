//! Answers a registry's challenge with a password or a token.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde::Deserialize;
use ureq::http::{HeaderMap, Method};

use crate::credentials::{self, Credentials};
use crate::endpoint::{Call, Endpoint};
use crate::retry::Failure;

/// What one endpoint has learned about getting in.
#[derive(Default)]
pub(crate) struct Session {
    credentials: Option<Credentials>,
    token_server: Option<TokenServer>,
    /// Only grows, so that a pull and a push side by side do not undo each other's token.
    scopes: BTreeSet<String>,
    header: Option<String>,
    renew_at: Option<Instant>,
}

struct TokenServer {
    realm: String,
    service: Option<String>,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u32>,
}

impl Session {
    /// The `Authorization` to send, once the endpoint has asked for one.
    pub fn header(&mut self, endpoint: &Endpoint) -> Result<Option<String>, Failure> {
        if self.renew_at.is_some_and(|time| time <= Instant::now()) {
            self.renew(endpoint)?;
        }
        Ok(self.header.clone())
    }

    /// Takes up the challenge in `headers`, which was the answer to `sent`.
    pub fn answer(
        &mut self,
        endpoint: &Endpoint,
        headers: &HeaderMap,
        sent: Option<&str>,
        pushing: bool,
    ) -> Result<(), Failure> {
        let known_scopes = self.scopes.len();
        let actions = if pushing { "pull,push" } else { "pull" };
        self.scopes.insert(format!("repository:{}:{actions}", endpoint.repository));
        let values = headers.get_all("www-authenticate").iter().filter_map(|it| it.to_str().ok());
        let mut challenges = values.flat_map(http_auth::parse_challenges).flatten();
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        self.token_server = bearer.and_then(|bearer| {
            let parameter = |name: &str| {
                let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
                found.map(|(_, value)| value.to_unescaped())
            };
            let scopes = parameter("scope").unwrap_or_default();
            self.scopes.extend(scopes.split_whitespace().map(Into::into));
            Some(TokenServer { realm: parameter("realm")?, service: parameter("service") })
        });
        let renewed_meanwhile = self.header.as_deref() != sent && self.scopes.len() == known_scopes;
        if renewed_meanwhile { Ok(()) } else { self.renew(endpoint) }
    }

    fn renew(&mut self, endpoint: &Endpoint) -> Result<(), Failure> {
        let credentials = match &self.credentials {
            Some(known) => Ok(known.clone()),
            None => credentials::find(&endpoint.client.settings, &endpoint.name),
        };
        let header = match credentials {
            Ok(credentials) => {
                self.credentials = Some(credentials.clone());
                self.log_in(endpoint, credentials)?
            }
            // Public images need a token too, and a broken helper must not keep them away.
            Err(broken) => {
                let is_first_try = self.header.is_none()
                    || self.renew_at.is_some_and(|time| time <= Instant::now());
                if !is_first_try || self.token_server.is_none() {
                    return Err(broken.into());
                }
                self.log_in(endpoint, Credentials::None).map_err(|failure| match failure {
                    Failure::Final(_) => broken.into(),
                    passing => passing,
                })?
            }
        };
        self.header = Some(header);
        Ok(())
    }

    fn log_in(&mut self, endpoint: &Endpoint, credentials: Credentials) -> Result<String, Failure> {
        match (&self.token_server, credentials) {
            (_, Credentials::RegistryToken(token)) => Ok(format!("Bearer {token}")),
            (None, Credentials::Password(header)) => Ok(header),
            (None, _) => Err(endpoint.denied("it asks for a password, and none is stored").into()),
            (Some(server), credentials) => {
                let asked_at = Instant::now();
                let (token, lifetime) = server.grant(endpoint, &self.scopes, &credentials)?;
                self.renew_at = Some(asked_at + lifetime.mul_f32(0.9));
                Ok(format!("Bearer {token}"))
            }
        }
    }
}

impl TokenServer {
    fn grant(
        &self,
        endpoint: &Endpoint,
        scopes: &BTreeSet<String>,
        credentials: &Credentials,
    ) -> Result<(String, Duration), Failure> {
        let scopes: Vec<&str> = scopes.iter().map(String::as_str).collect();
        let mut fields = vec![("client_id", "warmfork")];
        fields.extend(self.service.as_deref().map(|service| ("service", service)));
        let mut response = if let Credentials::IdentityToken(token) = credentials {
            let scope = scopes.join(" ");
            fields.extend([
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("scope", &scope),
            ]);
            let form = encode(&fields);
            let call = Call::new(Method::POST, &self.realm)
                .body("application/x-www-form-urlencoded", form.as_bytes());
            endpoint.send_to_token_server(&call, None)?
        } else {
            fields.extend(scopes.iter().map(|scope| ("scope", *scope)));
            let password = match credentials {
                Credentials::Password(header) => Some(header.as_str()),
                _ => None,
            };
            let url = with_query(&self.realm, &fields);
            endpoint.send_to_token_server(&Call::new(Method::GET, &url), password)?
        };
        match response.status().as_u16() {
            200..300 => {}
            400..=404 => {
                let why = format!("its token server answered {}", response.status());
                return Err(endpoint.denied(&why).into());
            }
            _ => return Err(endpoint.failure(response, "token")),
        }
        let body = endpoint.read(&mut response, 1 << 20, "token")?;
        let grant = serde_json::from_slice::<Grant>(&body).ok().and_then(|grant| {
            let token = grant.token.filter(|token| !token.is_empty()).or(grant.access_token)?;
            Some((token, Duration::from_secs(grant.expires_in.unwrap_or(60).into())))
        });
        grant.ok_or_else(|| endpoint.denied("its token server sent no token").into())
    }
}

pub(crate) fn with_query(url: &str, fields: &[(&str, &str)]) -> String {
    format!("{url}{}{}", if url.contains('?') { '&' } else { '?' }, encode(fields))
}

fn encode(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}
