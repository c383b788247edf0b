//! The records of `access/heapam_xlog.h` that take dead tuples off a page.

use zerocopy::{Unalign, transmute};

use super::headers::*;
use super::{Body, Major, Record, RelFile, feature, page_tuples};

/// An `xl_heap_prune`. Vacuum's second pass is none, since it frees only line pointers.
pub struct PruneRecord<'a> {
    pub file: RelFile,
    pub blkno: BlockNumber,
    body: Body<'a>,
    data: &'a [u8],
    major: Major,
}

impl<'a> PruneRecord<'a> {
    /// Returns `None` for any other record.
    pub fn parse(record: &Record, body: &Body<'a>, major: Major) -> Option<Self> {
        let prunes = match (record.rmid, record.info & XLOG_HEAP_OPMASK) {
            (RM_HEAP2_ID, XLOG_HEAP2_PRUNE_ON_ACCESS) => true,
            (RM_HEAP2_ID, XLOG_HEAP2_PRUNE_VACUUM_SCAN) => major.has(feature::PRUNE_FREEZE),
            _ => false,
        };
        let (file, blkno, data) = body.first_block.filter(|_| prunes)?;
        Some(Self {
            file: transmute!(*file),
            blkno,
            body: *body,
            data,
            major,
        })
    }

    /// Returns the line pointers that have lost their tuples, and with an image all that have none.
    /// Those that are redirected are left out. Returns `None` if the record is malformed.
    pub fn emptied(&self) -> Option<Vec<OffsetNumber>> {
        if let Some(block) = self.body.images().find(|it| it.blkno == self.blkno) {
            let page = block.image?.restore()?;
            let tuples = page_tuples(&page)?.into_iter().zip(1..);
            return Some(tuples.filter(|it| it.0.is_none()).map(|it| it.1).collect());
        }
        let (mut main, mut data) = (self.body.main_data, self.data);
        let mut emptied = Vec::new();
        if !self.major.has(feature::PRUNE_FREEZE) {
            let xl_heap_prune { nredirected, .. } = take(&mut main)?;
            take_array::<[OffsetNumber; 2]>(&mut data, nredirected.into())?;
            emptied.extend(std::iter::from_fn(|| take::<OffsetNumber>(&mut data)));
            return Some(emptied);
        }
        let flags: u16 = match self.major.has(feature::WIDE_PRUNE_FLAGS) {
            true => take(&mut main)?,
            false => take::<[u8; 2]>(&mut main).map(|[_reason, flags]| flags.into())?,
        };
        if flags & XLHP_HAS_FREEZE_PLANS != 0 {
            let xlhp_freeze_plans { nplans, .. } = take(&mut data)?;
            take_array::<xlhp_freeze_plan>(&mut data, nplans.into())?;
        }
        // Each of the other arrays is an `xlhp_prune_items`.
        if flags & XLHP_HAS_REDIRECTIONS != 0 {
            let ntargets: u16 = take(&mut data)?;
            take_array::<[OffsetNumber; 2]>(&mut data, ntargets.into())?;
        }
        for items in [XLHP_HAS_DEAD_ITEMS, XLHP_HAS_NOW_UNUSED_ITEMS] {
            if flags & items != 0 {
                let ntargets: u16 = take(&mut data)?;
                let targets = take_array::<OffsetNumber>(&mut data, ntargets.into())?;
                emptied.extend(targets.iter().map(Unalign::get));
            }
        }
        Some(emptied)
    }
}
