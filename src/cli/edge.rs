//! `waltee edge`: compress and encrypt, beside the primary.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use tokio::net::TcpListener;

use super::process::{STOP_SIGNALS, block_on, cancel_on};
use crate::config::parse_size;
use crate::edge::{Address, EdgeCache, EdgeKey, EdgeServer, Rate};

/// Run beside a primary, and compress and encrypt all that waltee gets from it
#[derive(clap::Args)]
pub struct Arguments {
    /// Where waltee connects, such as 0.0.0.0:6433
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// The only server that the edge connects to, such as 127.0.0.1:5432
    #[arg(long, value_name = "HOST:PORT")]
    primary: String,
    /// The file from `waltee keygen`, of which waltee has a copy
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
    /// The most to send each second over all connections, such as 1.5Mbit or 200kB
    #[arg(long, value_name = "RATE")]
    max_rate: Option<String>,
    /// Where to keep the last image of each page, so that the next costs few bytes
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most to keep there, and at the centre, such as 500MB [default: 1GB]
    #[arg(long, value_name = "SIZE", requires = "cache_dir")]
    cache_size: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    // Parsed here and not by clap, which would echo a connection string given by mistake.
    let listen: Address = arguments.listen.parse().context("--listen")?;
    let primary: Address = arguments.primary.parse().context("--primary")?;
    let max_rate = arguments.max_rate.as_deref().map(str::parse::<Rate>);
    let max_rate = max_rate.transpose().context("--max-rate")?;
    let key = EdgeKey::load(&arguments.key_file)?;
    let size = arguments.cache_size.as_deref().map(parse_size);
    let size = size
        .transpose()
        .context("--cache-size")?
        .unwrap_or(EdgeCache::DEFAULT_SIZE);
    let cache = arguments
        .cache_dir
        .map(|dir| EdgeCache::new(dir, size))
        .transpose()?;
    block_on(async {
        let stop = cancel_on(STOP_SIGNALS)?;
        let bound = TcpListener::bind((&listen.host[..], listen.port)).await;
        let listener = bound.map_err(|cause| {
            anyhow!("cannot listen on {listen}: {cause}; free that port, or choose another address")
        })?;
        tracing::info!("listening on {listen}, for the primary at {primary}");
        let server = EdgeServer::new(key, primary, max_rate, cache);
        stop.run_until_cancelled(server.serve(listener)).await;
        Ok(())
    })
}
