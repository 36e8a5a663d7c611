//! The password of a Valkey that is installed with Weir, which the servers keep equal to the one in its Secret.
//!
//! Valkey reads its password only when it starts. Restarting it for each rotation would interrupt exact counting, so a
//! server that is connected sets the new password. Existing connections stay authenticated.

use parking_lot::Mutex;
use redis::RedisResult;
use redis::aio::MultiplexedConnection;

#[derive(Default)]
pub struct ManagedPassword {
    /// The content of the Secret, once the API server has reported it. A mounted file can be a minute behind.
    desired: Mutex<Option<String>>,
    /// The password that Valkey is last known to have.
    accepted: Mutex<Option<String>>,
}

/// Removes what editors and `echo` add to a file.
pub(super) fn trim_password(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}

impl ManagedPassword {
    pub fn set_desired(&self, text: String) {
        *self.desired.lock() = Some(text);
    }

    /// The passwords to try, in order. Valkey starts with the Secret's content as it is, including a final newline.
    pub(super) fn list_candidates(&self, file_text: String) -> Vec<String> {
        let desired = self.desired.lock().clone().unwrap_or(file_text);
        let mut candidates = vec![trim_password(&desired).to_owned(), desired];
        candidates.extend(self.accepted.lock().clone());
        candidates.dedup();
        candidates
    }

    pub(super) fn record_accepted(&self, password: String) {
        *self.accepted.lock() = Some(password);
    }

    /// Does nothing if Valkey already has the desired password.
    pub(super) async fn apply(&self, mut connection: MultiplexedConnection) -> RedisResult<()> {
        let desired = self.desired.lock().as_deref().map(|text| trim_password(text).to_owned());
        // An empty password would turn authentication off.
        let Some(desired) =
            desired.filter(|desired| !desired.is_empty() && self.accepted.lock().as_ref() != Some(desired))
        else {
            return Ok(());
        };
        redis::cmd("CONFIG").arg("SET").arg("requirepass").arg(&desired).exec_async(&mut connection).await?;
        tracing::info!("set the password of Valkey to the one in its Secret");
        self.record_accepted(desired);
        Ok(())
    }
}
