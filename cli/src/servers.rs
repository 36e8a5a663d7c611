//! How the commands that people run reach the server's replicas.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use kube::Client;
use serde::de::DeserializeOwned;
use weir_operator::{AskError, Replica};

use crate::access::{Access, Cluster, plainly};

const REPLICA_PATIENCE: Duration = Duration::from_secs(3);

impl Cluster {
    pub async fn servers(&self) -> Result<Servers> {
        let replicas = Replica::all(self.client.clone(), &self.home).await.map_err(plainly);
        let replicas = replicas.context("cannot find the servers, which takes the role weir-look")?;
        Ok(Servers { replicas, through: Some(self.client.clone()) })
    }
}

pub struct Servers {
    pub replicas: Vec<Replica>,
    through: Option<Client>,
}

impl Servers {
    /// Each replica's name, and its answer.
    pub async fn ask<T: DeserializeOwned>(&self, path: &str, body: Option<&[u8]>) -> Vec<(&str, Result<T>)> {
        let answers = self.replicas.iter().map(async |replica| {
            let asked = replica.ask(self.through.as_ref(), path, body.map(Vec::from));
            let answer = tokio::time::timeout(REPLICA_PATIENCE, asked).await.context("it does not answer");
            (replica.name.as_str(), answer.and_then(|answer: Result<T, AskError>| Ok(answer?)))
        });
        join_all(answers).await
    }

    /// The answers that came, and a line for each that did not. With none, it is an error.
    pub async fn gather<T: DeserializeOwned>(&self, path: &str, body: Option<&[u8]>) -> Result<Gathered<'_, T>> {
        let (mut answers, mut missing) = (Vec::new(), Vec::new());
        for (name, answer) in self.ask(path, body).await {
            match answer {
                Ok(answer) => answers.push((name, answer)),
                Err(error) => missing.push(format!("Replica {name} is left out: {error:#}")),
            }
        }
        ensure!(!answers.is_empty(), "no server replica answers; run weir doctor. {}", missing.join(". "));
        Ok((answers, missing))
    }
}

pub type Gathered<'a, T> = (Vec<(&'a str, T)>, Vec<String>);

/// For the commands that also work with no cluster.
#[derive(clap::Args)]
pub struct ServerAccess {
    /// Ask the one server with this --console address, in place of a cluster's.
    #[arg(long, env = "WEIR_CONSOLE", value_name = "ADDR")]
    console: Option<SocketAddr>,
    #[command(flatten)]
    access: Access,
}

impl ServerAccess {
    /// Also returns the namespace to keep to.
    pub async fn connect(&self) -> Result<(Servers, Option<String>)> {
        if let Some(console) = self.console {
            let namespace = self.access.named_namespace();
            return Ok((Servers { replicas: vec![Replica::at(console)], through: None }, namespace));
        }
        let cluster = self.access.connect().await?;
        Ok((cluster.servers().await?, cluster.namespace))
    }
}
