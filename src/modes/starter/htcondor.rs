//! Telling HTCondor that its wrapper has failed, and not the job.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::exec::launch::program::c_string;

/// `file` is in the job's directory, which HTCondor makes private and then searches as its own user.
pub fn report(file: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(file, format!("{text}\n"))?;
    fs::set_permissions(file, Permissions::from_mode(0o644))?;
    let directory = file.with_file_name(".");
    if fs::metadata(&directory)?.mode() & 0o001 == 0 {
        let_search(&directory, fs::metadata(directory.join(".."))?.uid())?;
    }
    Ok(())
}

/// Sets the ACL `u::rwx,u:UID:x,g::-,m::x,o::-`, so that no third user gains anything.
#[expect(unsafe_code)]
fn let_search(directory: &Path, uid: u32) -> anyhow::Result<()> {
    const VERSION: u32 = 2;
    let entries: [(u16, u16, u32); 5] =
        [(0x01, 7, 0), (0x02, 1, uid), (0x04, 0, 0), (0x10, 1, 0), (0x20, 0, 0)];
    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        acl.extend(id.to_le_bytes());
    }
    let (path, name) = (c_string(directory.as_os_str())?, c"system.posix_acl_access");
    // SAFETY: both are strings, and the kernel reads that many bytes of the value.
    match unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), acl.as_ptr().cast(), acl.len(), 0) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error().into()),
    }
}
