//! Which primary holds each group of keys.
//!
//! The client library's own Cluster connection is not used: it sends a command again when a connection breaks, which
//! could charge twice, and it does not tell which shard is down.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Value, from_redis_value_ref};
use weir_engine::digest::CounterId;

use super::Common;
use super::dial::{Failure, Role};
use super::keys::{self, GROUPS};
use super::node::Node;
use super::url::{Address, Kind};

const ASK_EVERY: Duration = Duration::from_millis(500);
const NEXT_GUIDE: Duration = Duration::from_millis(100);

type Owners = [Option<Address>; GROUPS];

pub(super) struct Routes {
    common: Arc<Common>,
    groups: ArcSwap<[Option<Arc<Node>>; GROUPS]>,
    /// The owners of groups, and any that a slot is on its way to.
    nodes: Mutex<Vec<Arc<Node>>>,
    /// Why the last guide could not say.
    fault: Mutex<Option<String>>,
}

impl Routes {
    pub fn new(common: Arc<Common>) -> Self {
        Self { common, groups: ArcSwap::default(), nodes: Mutex::default(), fault: Mutex::default() }
    }

    pub fn owner(&self, group: usize) -> Option<Arc<Node>> {
        self.groups.load()[group].clone()
    }

    /// Each primary that owns a group, once.
    pub fn list_owners(&self) -> Vec<Arc<Node>> {
        let mut owners: Vec<_> = self.groups.load().iter().flatten().cloned().collect();
        owners.sort_by_key(Arc::as_ptr);
        owners.dedup_by(|a, b| Arc::ptr_eq(a, b));
        owners
    }

    pub fn node(&self, address: &Address) -> Arc<Node> {
        let mut nodes = self.nodes.lock();
        nodes.iter().find(|node| node.address() == address).cloned().unwrap_or_else(|| {
            let node = Arc::new(Node::start(Arc::clone(&self.common), address.clone()));
            nodes.push(Arc::clone(&node));
            node
        })
    }

    pub fn moved(&self, group: usize, address: &Address) -> Arc<Node> {
        let node = self.node(address);
        self.groups.rcu(|groups| {
            let mut groups = (**groups).clone();
            groups[group] = Some(Arc::clone(&node));
            groups
        });
        node
    }

    /// Why some group cannot be counted, if one cannot. A guide that is down is no trouble while the primaries are up.
    pub fn trouble(&self) -> Option<String> {
        self.groups.load().iter().find_map(|node| match node {
            Some(node) => node.trouble(),
            None => self.fault.lock().clone(),
        })
    }

    /// Tells whether a counter's primary is free of trouble just now.
    pub fn well_groups(&self) -> impl Fn(CounterId) -> bool + use<> {
        let is_well = self.groups.load().each_ref().map(|node| node.as_ref().is_some_and(|it| it.trouble().is_none()));
        move |counter| is_well[keys::group(counter)]
    }

    /// Keeps the routes up to date, for as long as it is polled.
    pub async fn follow(&self) {
        let url = &self.common.settings.url;
        if url.kind == Kind::Single {
            self.adopt(&std::array::from_fn(|_| url.hosts.first().cloned()));
            return std::future::pending().await;
        }
        loop {
            let mut guides = url.hosts.clone();
            if url.kind == Kind::Cluster {
                guides.extend(self.nodes.lock().iter().map(|node| node.address().clone()));
            }
            for guide in guides {
                if let Err(failure) = self.consult(&guide).await {
                    *self.fault.lock() = Some(format!("{guide}: {failure}"));
                    tokio::time::sleep(NEXT_GUIDE).await;
                }
            }
        }
    }

    /// Asks one guide for as long as its answers work. One that is cut off from the others may be out of date.
    async fn consult(&self, guide: &Address) -> Result<(), Failure> {
        let settings = &self.common.settings;
        let mut connection = settings.dial(guide, Role::Guide).await?;
        loop {
            self.adopt(&settings.unless_silent(self.owners(guide, &mut connection)).await?);
            *self.fault.lock() = Some("some of the Cluster's slots have no owner".into());
            tokio::time::sleep(ASK_EVERY).await;
            if self.trouble().is_some() {
                return Ok(());
            }
        }
    }

    async fn owners(&self, guide: &Address, connection: &mut MultiplexedConnection) -> Result<Owners, Failure> {
        if let Kind::Sentinel { master } = &self.common.settings.url.kind {
            let found: Option<(String, u16)> =
                redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(master).query_async(connection).await?;
            let (host, port) = found.ok_or_else(|| Failure::UnknownMaster(master.clone()))?;
            return Ok(std::array::from_fn(|_| Some(guide.beside(&host, port))));
        }
        let rows: Vec<Vec<Value>> = redis::cmd("CLUSTER").arg("SLOTS").query_async(connection).await?;
        let range = |row: &Vec<Value>| {
            let [first, last, Value::Array(primary), ..] = row.as_slice() else { return None };
            let [first, last, port] = [first, last, primary.get(1)?].map(|it| from_redis_value_ref::<usize>(it).ok());
            let host: Option<String> = from_redis_value_ref(&primary[0]).ok()?;
            Some((first?..=last?, guide.beside(&host.unwrap_or_default(), port?.try_into().ok()?)))
        };
        let ranges: Vec<_> = rows.iter().map(range).collect::<Option<_>>().ok_or(Failure::Unreadable)?;
        Ok(std::array::from_fn(|group| {
            let owner = ranges.iter().find(|(slots, _)| slots.contains(&keys::slot(group)));
            owner.map(|(_, address)| address.clone())
        }))
    }

    /// A group that the guide knows nothing of keeps its route.
    fn adopt(&self, owners: &Owners) {
        let groups = std::array::from_fn(|group| match &owners[group] {
            Some(address) => Some(self.node(address)).inspect(|node| node.set_probe_group(group)),
            None => self.owner(group),
        });
        self.groups.store(Arc::new(groups));
        self.nodes.lock().retain(|node| Arc::strong_count(node) > 1);
    }
}
