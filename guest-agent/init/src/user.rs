//! An image's `USER`, looked up in its own `/etc/passwd` and `/etc/group`, by Docker's rules.

use std::{fs, io};

#[derive(Debug, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    pub fn find(spec: &str) -> io::Result<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::among(spec, &read("/etc/passwd"), &read("/etc/group")).map_err(io::Error::other)
    }

    fn among(spec: &str, passwd: &str, groups: &str) -> Result<Self, String> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        // Root is there even in an image with no such files.
        let number = |name: &str| match name {
            "root" | "" => Some(0),
            _ => name.parse().ok().filter(|id| *id != u32::MAX),
        };
        let entry = rows(passwd).find(|row| row[0] == user || row[2] == user);
        let field = |index: usize| entry.as_ref().and_then(|row| row.get(index).copied());
        let uid = field(2).and_then(|id| id.parse().ok()).or(number(user));
        let uid = uid.ok_or_else(|| format!("/etc/passwd has no user {user:?}"))?;
        let home = field(5).unwrap_or(if uid == 0 { "/root" } else { "/" }).to_owned();
        if !group.is_empty() {
            let listed =
                rows(groups).find(|row| row[0] == group).and_then(|row| row[2].parse().ok());
            let gid = listed.or(number(group));
            let gid = gid.ok_or_else(|| format!("/etc/group has no group {group:?}"))?;
            return Ok(Self { uid, gid, groups: vec![gid], home });
        }
        let gid = field(3).and_then(|id| id.parse().ok()).unwrap_or(0);
        let is_member = |row: &Vec<&str>| row[3].split(',').any(|name| Some(name) == field(0));
        let others = rows(groups).filter(is_member).filter_map(|row| row[2].parse().ok());
        let groups = [gid].into_iter().chain(others.filter(|other| *other != gid)).collect();
        Ok(Self { uid, gid, groups, home })
    }
}

fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() >= 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(spec: &str) -> Result<(u32, Vec<u32>, String), String> {
        let passwd = "# users\r\napp:x:1234:99::/home/app:/bin/sh\r\n";
        let user = User::among(spec, passwd, "staff:x:50:other,app\r\nempty:x:51:\r\n")?;
        assert_eq!(user.gid, user.groups[0]);
        Ok((user.uid, user.groups, user.home))
    }

    #[test]
    fn every_form_of_user_is_read_as_docker_reads_it() {
        assert_eq!(ids("app"), Ok((1234, vec![99, 50], "/home/app".into())));
        assert_eq!(ids("1234"), ids("app"));
        assert_eq!(ids("app:empty"), Ok((1234, vec![51], "/home/app".into())));
        assert_eq!(ids("7:8"), Ok((7, vec![8], "/".into())));
        assert_eq!(ids("7"), Ok((7, vec![0], "/".into())));
        assert_eq!(ids("root"), Ok((0, vec![0], "/root".into())));
        assert!(ids("nobody").unwrap_err().contains("no user \"nobody\""));
        assert!(ids("app:wheel").unwrap_err().contains("no group \"wheel\""));
        assert!(ids("4294967295").is_err());
    }
}
