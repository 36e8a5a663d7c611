//! Does a kubelet's job: creates a workload's pod, and runs its container's command under its account, with its
//! variables and files. Only addresses and mount points change.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use base64::prelude::*;
use serde_json::Value;
use tempfile::TempDir;
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::process::{Process, free_address, tool};
use weir_tests::weir::{self, Daemon};

pub struct Kubelet<'a> {
    cluster: &'a Cluster,
    mounts: TempDir,
    /// Stands for the Service of the chart's Valkey.
    pub valkey: SocketAddr,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl<'a> Kubelet<'a> {
    pub fn new(cluster: &'a Cluster) -> Result<Self> {
        Ok(Self { cluster, mounts: TempDir::new()?, valkey: free_address() })
    }

    /// One of Weir's own, once both its probes pass.
    pub async fn run(&self, deployment: &str) -> Result<Daemon> {
        let (mut daemon, container) = self.start(deployment).await?;
        for probe in ["livenessProbe", "readinessProbe"] {
            let call = daemon.get(text(&container[probe]["httpGet"]["path"]));
            daemon.process.wait_for(async || call.text().await.map(drop)).await?;
        }
        Ok(daemon)
    }

    /// Also returns the container.
    pub async fn start(&self, deployment: &str) -> Result<(Daemon, Value)> {
        let (pod, admin) = (self.create_pod(deployment).await?, free_address());
        let container = &pod["spec"]["containers"][0];
        let mut changes = vec![
            ("0.0.0.0:8082".into(), admin.to_string()),
            ("/data".into(), self.mounts.path().display().to_string()),
            ("127.0.0.1:8083".into(), "127.0.0.1:0".into()),
            ("0.0.0.0:8081".into(), "127.0.0.1:0".into()),
            (format!("weir-valkey.{NAMESPACE}.svc.cluster.local"), self.valkey.to_string()),
        ];
        let mut command = match container["command"][0].as_str() {
            Some(program) => tool(program)?,
            None => weir::command()?,
        };
        command.env("KUBECONFIG", self.cluster.kubeconfig_for(text(&pod["spec"]["serviceAccountName"])).await?);
        for variable in items(&container["env"]) {
            let (name, from) = (text(&variable["name"]), &variable["valueFrom"]);
            let value = match (from["fieldRef"]["fieldPath"].as_str(), from.get("secretKeyRef")) {
                (Some(path), _) => text(path.split('.').fold(&pod, |value, key| &value[key])).into(),
                (_, Some(secret)) => self.read("secret", &secret["name"], text(&secret["key"])).await?,
                _ => text(&variable["value"]).into(),
            };
            command.env(name, &value);
            changes.push((format!("$({name})"), value));
        }
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&pod["spec"]["volumes"]).find(|it| it["name"] == mount["name"]).context("no volume")?;
            let folder = self.mounts.path().join(text(&pod["metadata"]["name"])).join(text(&mount["name"]));
            self.fill(&folder, volume).await?;
            changes.push((format!("={}/", text(&mount["mountPath"])), format!("={}/", folder.display())));
        }
        let local = |argument| changes.iter().fold(text(argument).to_owned(), |it, (old, new)| it.replace(old, new));
        command.args(items(&container["args"]).map(local));
        if container["name"] == "valkey" {
            command.args(["--bind", "127.0.0.1", "--port", &self.valkey.port().to_string()]);
        }
        Ok((Daemon { process: Process::start(command)?, admin }, container.clone()))
    }

    async fn create_pod(&self, deployment: &str) -> Result<Value> {
        let kind = if deployment == "weir-valkey" { "statefulset" } else { "deployment" };
        let mut pod = self.cluster.get(NAMESPACE, &format!("{kind}/{deployment}")).await?["spec"]["template"].take();
        let name = format!("{deployment}-{}", rand::random::<u32>());
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        (pod["metadata"]["name"], pod["metadata"]["namespace"]) = (name.clone().into(), NAMESPACE.into());
        self.cluster.apply(&pod.to_string()).await?;
        let mut pod = self.cluster.get(NAMESPACE, &format!("pod/{name}")).await?;
        pod["status"]["podIP"] = "127.0.0.1".into();
        Ok(pod)
    }

    async fn fill(&self, folder: &std::path::Path, volume: &Value) -> Result<()> {
        std::fs::create_dir_all(folder)?;
        let sources = items(&volume["projected"]["sources"]).chain([volume]);
        for (kind, source) in sources.flat_map(|it| ["secret", "configMap"].map(|kind| (kind, &it[kind]))) {
            let Some(name) = source.get("name").or(source.get("secretName")) else { continue };
            let object = self.cluster.get(NAMESPACE, &format!("{kind}/{}", text(name))).await?;
            let mut files: Vec<_> = items(&source["items"]).map(|it| (text(&it["key"]), text(&it["path"]))).collect();
            if files.is_empty() {
                files.extend(object["data"].as_object().into_iter().flatten().map(|(key, _)| (&**key, &**key)));
            }
            for (key, path) in files {
                std::fs::write(folder.join(path), self.read(kind, name, key).await?)?;
            }
        }
        Ok(())
    }

    async fn read(&self, kind: &str, name: &Value, key: &str) -> Result<String> {
        let object = self.cluster.get(NAMESPACE, &format!("{kind}/{}", text(name))).await?;
        let value = object["data"][key].as_str().with_context(|| format!("{name} has no {key}"))?;
        Ok(if kind == "secret" { String::from_utf8(BASE64_STANDARD.decode(value)?)? } else { value.into() })
    }
}
