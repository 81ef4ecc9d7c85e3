//! Tells HTCondor that its job wrapper, `steprun-starter`, has failed, so that the job is not blamed.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::exec::launch::program::c_string;

/// Writes `text` to HTCondor's wrapper error `file`. The file is in the job's private directory, and
/// HTCondor reads it as its own user, so that user is given the right to search the directory.
pub fn report(file: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(file, format!("{text}\n"))?;
    fs::set_permissions(file, Permissions::from_mode(0o644))?;
    let directory = file.with_file_name(".");
    if fs::metadata(&directory)?.mode() & 0o001 == 0 {
        let_search(&directory, fs::metadata(directory.join(".."))?.uid())?;
    }
    Ok(())
}

/// Lets the user `uid`, and nobody else, search `directory`, by the ACL `u::rwx,u:UID:x,g::-,m::x,o::-`.
#[expect(unsafe_code)]
fn let_search(directory: &Path, uid: u32) -> anyhow::Result<()> {
    const VERSION: u32 = 2;
    // Each entry of the ACL is a tag, the rights and a uid, in the kernel's `posix_acl_xattr_entry`
    // format.
    let entries: [(u16, u16, u32); 5] =
        [(0x01, 7, 0), (0x02, 1, uid), (0x04, 0, 0), (0x10, 1, 0), (0x20, 0, 0)];
    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        acl.extend(id.to_le_bytes());
    }
    let path = c_string(directory.as_os_str())?;
    let name = c"system.posix_acl_access";
    // SAFETY: `path` and `name` end in NUL, and the kernel reads only `acl.len()` bytes of `acl`.
    match unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), acl.as_ptr().cast(), acl.len(), 0) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error().into()),
    }
}
