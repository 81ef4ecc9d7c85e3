//! A port on the loopback address, for which a task needs no descriptor of ours.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use nix::sys::socket::{Backlog, listen};
use nix::unistd::geteuid;

pub struct Port {
    pub listener: TcpListener,
    pub number: u16,
}

impl Port {
    pub fn open() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // All the tasks call at once.
        listen(&listener, Backlog::MAXCONN)?;
        listener.set_nonblocking(true)?;
        Ok(Self { number: listener.local_addr()?.port(), listener })
    }

    /// The calls that are waiting. Anyone on the node can call, so other users' are dropped.
    pub fn own_callers(&self) -> io::Result<Vec<TcpStream>> {
        let mut callers = Vec::new();
        for caller in self.listener.incoming() {
            match caller {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                caller => callers.push(caller?),
            }
        }
        let sockets = std::fs::read_to_string("/proc/net/tcp")?;
        let spell = |port| format!("{:08X}:{port:04X}", u32::from_ne_bytes([127, 0, 0, 1]));
        let (ours, user) = (spell(self.number), geteuid().to_string());
        let rows = sockets.lines().filter(|row| row.contains(&ours));
        let own_address = |row| match str::split_whitespace(row).collect::<Vec<_>>()[..] {
            [_, from, to, "01", _, _, _, uid, ..] if to == ours && uid == user => Some(from),
            _ => None,
        };
        let own: Vec<&str> = rows.filter_map(own_address).collect();
        callers.retain(|caller| {
            let from = caller.peer_addr().ok().filter(|it| it.ip() == Ipv4Addr::LOCALHOST);
            from.is_some_and(|it| own.contains(&&*spell(it.port())))
                && caller.set_nodelay(true).is_ok()
        });
        Ok(callers)
    }
}
