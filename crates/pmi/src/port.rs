//! A TCP port on the loopback address. A task can reach a port even from a program that has closed
//! the descriptors that it inherited, as Python's `subprocess` does.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use anyhow::Result;
use nix::sys::socket::{Backlog, listen};
use nix::unistd::geteuid;
use procfs::net::TcpState;

/// A listening socket on 127.0.0.1, whose port number the kernel has chosen.
pub struct Port {
    pub listener: TcpListener,
    pub number: u16,
}

impl Port {
    pub fn open() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // All the tasks connect at once, so the backlog is made as long as the kernel allows.
        listen(&listener, Backlog::MAXCONN)?;
        listener.set_nonblocking(true)?;
        Ok(Self { number: listener.local_addr()?.port(), listener })
    }

    /// Accepts all the connections that are waiting, and returns those that this user has made.
    /// Anyone on the node can connect to a TCP port, so other users' connections are closed.
    pub fn accept_own_users(&self) -> Result<Vec<TcpStream>> {
        let mut accepted = Vec::new();
        for connection in self.listener.incoming() {
            match connection {
                Ok(connection) => accepted.push(connection),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error.into()),
            }
        }

        let own_addresses = self.addresses_of_own_clients()?;
        let mut own = Vec::new();
        for connection in accepted {
            let is_own = connection.peer_addr().is_ok_and(|peer| own_addresses.contains(&peer));
            if is_own && connection.set_nodelay(true).is_ok() {
                own.push(connection);
            }
        }
        Ok(own)
    }

    /// Returns the addresses of this user's sockets that are connected to the port. TCP has no
    /// `SO_PEERCRED`, but the kernel's table of sockets gives each socket's owner.
    fn addresses_of_own_clients(&self) -> Result<Vec<SocketAddr>> {
        let server = SocketAddr::from((Ipv4Addr::LOCALHOST, self.number));
        let uid = geteuid().as_raw();
        let mut addresses = Vec::new();
        for socket in procfs::net::tcp()? {
            if socket.remote_address == server
                && socket.state == TcpState::Established
                && socket.uid == uid
            {
                addresses.push(socket.local_address);
            }
        }
        Ok(addresses)
    }
}
