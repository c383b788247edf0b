use std::fs;
use std::path::Path;

use super::*;
use crate::edge::codec::{PageCache, PageId};
use crate::store::disk;
use crate::wal::PAGE_SIZE;

const SIZE: u64 = 1 << 20;

fn connect(edge: &Path, centre: &Path, limit: Option<u64>) -> (Directory, CentrePages) {
    let (mut directory, summary) = EdgeCache::new(edge.into(), SIZE).unwrap().open().unwrap();
    let cache = CentreCache::default();
    cache.keep_in(centre.into(), limit);
    let (pages, holdings) = cache.open(&summary).unwrap();
    directory.agree(&holdings);
    (directory, pages)
}

/// Sends a version of each page, and returns those that were held. The centre may miss them.
fn send(
    edge: &mut Directory,
    mut centre: Option<&mut CentrePages>,
    ids: impl Iterator<Item = u64>,
    version: u8,
) -> Vec<u64> {
    let send = |&id: &u64| {
        let (slot, held) = edge.place(PageId(id)).unwrap();
        let [mut ours, mut theirs, mut page] = [[version; PAGE_SIZE]; 3];
        page[..8].copy_from_slice(&id.to_le_bytes());
        let held = held && edge.read(slot, &mut ours);
        edge.write(slot, PageId(id), &page);
        if let Some(centre) = &mut centre {
            assert!(!held || centre.read(slot, &mut theirs) && ours == theirs);
            centre.write(slot, PageId(id), &page);
            assert!(centre.unwritten.is_none());
        }
        held
    };
    ids.filter(send).collect()
}

#[test]
fn only_the_pages_that_a_cut_lost_are_given_up() {
    let [a, b] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (mut edge, mut centre) = connect(a.path(), b.path(), None);
    assert!(send(&mut edge, Some(&mut centre), 0..100, 1).is_empty());
    send(&mut edge, None, [7, 70, 100].into_iter(), 2);
    drop((edge, centre));

    let (mut edge, mut centre) = connect(a.path(), b.path(), None);
    let kept = Vec::from_iter((0..100).filter(|id| ![7, 70].contains(id)));
    assert_eq!(send(&mut edge, Some(&mut centre), 0..101, 3), kept);
}

#[test]
fn both_ends_keep_to_the_smaller_size_and_to_the_newest_pages() {
    for limit in [None, Some(SIZE / 4)] {
        let [a, b] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (mut edge, mut centre) = connect(a.path(), b.path(), limit);
        send(&mut edge, Some(&mut centre), 0..500, 1);
        assert_eq!(send(&mut edge, Some(&mut centre), 480..500, 2).len(), 20);
        let most = limit.unwrap_or(SIZE);
        for size in [a.path(), b.path()].map(disk::size) {
            assert!((most - 9000..=most).contains(&size), "{size}");
        }
    }
}

#[test]
fn a_file_that_is_missing_short_or_foreign_holds_less() {
    for (end, file, length) in (0..12).map(|case| (case % 2, case / 2 % 2, case / 4)) {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (mut edge, mut centre) = connect(dirs[0].path(), dirs[1].path(), None);
        send(&mut edge, Some(&mut centre), 0..100, 1);
        drop((edge, centre));
        let path = dirs[end]
            .path()
            .join(["waltee-cache.pages", "waltee-cache.index"][file]);
        let bytes = fs::read(&path).unwrap();
        match length {
            0 => fs::remove_file(&path),
            1 => fs::write(&path, &bytes[..bytes.len() - 100]),
            _ => fs::write(&path, vec![7; bytes.len()]),
        }
        .unwrap();
        let (mut edge, mut centre) = connect(dirs[0].path(), dirs[1].path(), None);
        let held = send(&mut edge, Some(&mut centre), 0..100, 2).len();
        assert!(held < 100 && (held > 80) == (length == 1), "{held}");
        assert_eq!(send(&mut edge, Some(&mut centre), 0..100, 3).len(), 100);
    }
}

#[test]
fn failures_in_a_row_give_up_the_cache_and_then_the_codec() {
    let [a, b] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (_directory, summary) = EdgeCache::new(a.path().into(), SIZE)
        .unwrap()
        .open()
        .unwrap();
    let cache = CentreCache::default();
    cache.keep_in(b.path().join("cache"), None);
    let links = [(); 5].map(|()| {
        let (pages, trusts_codec) = (cache.open(&summary).map(|it| it.0), cache.trusts_codec());
        let has_cache = pages.is_some();
        cache.fail(pages);
        u8::from(has_cache) + u8::from(trusts_codec)
    });
    assert_eq!(links, [2, 2, 2, 1, 0]);
}
