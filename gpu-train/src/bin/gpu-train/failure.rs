//! Ending with an error: at once, and with advice only if that comes soon.

use std::process::{self, ExitCode};
use std::thread;
use std::time::Duration;

use gpu_train::{Advice, Error, Result};

use crate::say;

const ADVICE_SECONDS: u64 = 10;

pub struct Failure {
    error: Error,
    seek_advice: Option<Box<dyn FnOnce() -> Result<Advice>>>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, seek_advice: None }
    }
}

impl Failure {
    pub fn with_advice(error: Error, seek: impl FnOnce() -> Result<Advice> + 'static) -> Self {
        Self { error, seek_advice: Some(Box::new(seek)) }
    }

    pub fn report(self) -> ExitCode {
        let status = self.error.exit_status();
        say(format_args!("error: {}", self.error));
        if let Some(seek) = self.seek_advice {
            say(format_args!("looking for what would fit, for up to {ADVICE_SECONDS} s"));
            // A dry run cannot be interrupted, but it has nothing to lose.
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(ADVICE_SECONDS));
                say(
                    "nothing found in that time: `gpu-train plan`, with the same flags, has no limit",
                );
                process::exit(status.into());
            });
            match seek() {
                Ok(advice) => say(advice),
                Err(_) => say("nothing was found"),
            }
        }
        ExitCode::from(status)
    }
}
