//! The names of types, as `format_type` prints them.

use super::input::VARHDRSZ;
use super::{Name, quote_identifier, quote_qualified};
use crate::wal::{Major, Oid};

// `catalog/pg_type_d.h`
const BOOLOID: u32 = 16;
const INT8OID: u32 = 20;
const INT2OID: u32 = 21;
const INT4OID: u32 = 23;
const JSONOID: u32 = 114;
const FLOAT4OID: u32 = 700;
const FLOAT8OID: u32 = 701;
const BPCHAROID: u32 = 1042;
const VARCHAROID: u32 = 1043;
const TIMEOID: u32 = 1083;
const TIMESTAMPOID: u32 = 1114;
const TIMESTAMPTZOID: u32 = 1184;
const INTERVALOID: u32 = 1186;
const TIMETZOID: u32 = 1266;
const BITOID: u32 = 1560;
const VARBITOID: u32 = 1562;
const NUMERICOID: u32 = 1700;

/// All that is needed to name a type in SQL. An array is named after its element, which all
/// fields but `array` then describe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypeName {
    pub oid: Oid,
    pub schema: Name,
    pub name: Name,
    pub array: bool,
    /// The C symbol of the type's `typmodout`, if it has one.
    pub modifier_output: Option<Name>,
}

impl TypeName {
    /// Appends what `format_type(oid, modifier)` prints. `qualify` is for a type that the search
    /// path does not find; the types that SQL has its own words for are never qualified.
    ///
    /// A modifier that [`Self::knows_modifier`] denies is left out.
    pub fn write(&self, modifier: Option<i32>, qualify: bool, major: Major, out: &mut Vec<u8>) {
        let (word, zone) = match self.oid.0 {
            // Without a length, SQL's words for these two would mean a length of one.
            BPCHAROID | BITOID if modifier.is_some_and(|modifier| modifier < 0) => ("", ""),
            BOOLOID => ("boolean", ""),
            INT8OID => ("bigint", ""),
            INT2OID => ("smallint", ""),
            INT4OID => ("integer", ""),
            JSONOID => ("json", ""),
            FLOAT4OID => ("real", ""),
            FLOAT8OID => ("double precision", ""),
            BPCHAROID => ("character", ""),
            VARCHAROID => ("character varying", ""),
            TIMEOID => ("time", " without time zone"),
            TIMESTAMPOID => ("timestamp", " without time zone"),
            TIMESTAMPTZOID => ("timestamp", " with time zone"),
            INTERVALOID => ("interval", ""),
            TIMETZOID => ("time", " with time zone"),
            BITOID => ("bit", ""),
            VARBITOID => ("bit varying", ""),
            NUMERICOID => ("numeric", ""),
            _ => ("", ""),
        };
        match word {
            "" if qualify => quote_qualified(&self.schema, &self.name, major, out),
            "" => quote_identifier(&self.name, major, out),
            _ => out.extend_from_slice(word.as_bytes()),
        }
        match modifier.and_then(|modifier| self.modifier_text(modifier)) {
            Some(text) => out.extend_from_slice(text.as_bytes()),
            None => out.extend_from_slice(zone.as_bytes()),
        }
        if self.array {
            out.extend_from_slice(b"[]");
        }
    }

    /// Returns whether waltee can print this modifier of the type, which takes its `typmodout`.
    pub fn knows_modifier(&self, modifier: i32) -> bool {
        modifier < 0 || self.modifier_text(modifier).is_some()
    }

    /// Returns whether the bare name finds this type if `pg_catalog` is searched and then `path`.
    pub fn is_visible(&self, path: &[Name]) -> bool {
        let built_in = || (BUILT_IN.split(' ')).any(|name| name.as_bytes() == &*self.name);
        &*self.schema == b"pg_catalog" || path.contains(&self.schema) && !built_in()
    }

    /// Returns what the type's `typmodout` prints, if waltee knows that function.
    pub fn modifier_text(&self, modifier: i32) -> Option<String> {
        if modifier < 0 {
            return None;
        }
        // The modifiers of the string types and of numeric count a value's length header.
        let net = modifier - VARHDRSZ as i32;
        Some(match self.modifier_output.as_deref() {
            None | Some(b"bittypmodout" | b"varbittypmodout") => format!("({modifier})"),
            Some(b"bpchartypmodout" | b"varchartypmodout") if net > 0 => format!("({net})"),
            Some(b"numerictypmodout") if net >= 0 => {
                // `numeric_typmod_precision`, and `numeric_typmod_scale`: eleven bits, signed.
                format!("({},{})", net >> 16, net << 21 >> 21)
            }
            Some(b"bpchartypmodout" | b"varchartypmodout" | b"numerictypmodout") => String::new(),
            Some(b"timetypmodout" | b"timestamptypmodout") => {
                format!("({modifier}) without time zone")
            }
            Some(b"timetztypmodout" | b"timestamptztypmodout") => {
                format!("({modifier}) with time zone")
            }
            Some(b"intervaltypmodout") => interval_modifier(modifier)?,
            Some(b"postgis_typmod_out") => postgis_modifier(modifier)?,
            Some(_) => return None,
        })
    }
}

/// The names in `pg_catalog` that hide a type of the same name elsewhere, but for those that
/// start with `pg_`.
const BUILT_IN: &str = "aclitem any anyarray anycompatible anycompatiblearray \
    anycompatiblemultirange anycompatiblenonarray anycompatiblerange anyelement anyenum \
    anymultirange anynonarray anyrange bit bool box bpchar bytea char cid cidr circle cstring date \
    datemultirange daterange event_trigger fdw_handler float4 float8 gtsvector index_am_handler \
    inet int2 int2vector int4 int4multirange int4range int8 int8multirange int8range internal \
    interval json jsonb jsonpath language_handler line lseg macaddr macaddr8 money name numeric \
    nummultirange numrange oid oidvector path point polygon record refcursor regclass regcollation \
    regconfig regdictionary regnamespace regoper regoperator regproc regprocedure regrole regtype \
    table_am_handler text tid time timestamp timestamptz timetz trigger tsm_handler tsmultirange \
    tsquery tsrange tstzmultirange tstzrange tsvector txid_snapshot unknown uuid varbit varchar \
    void xid xid8 xml";

/// Prints an `INTERVAL_TYPMOD` (`utils/timestamp.h`): the range of fields, and the precision.
fn interval_modifier(modifier: i32) -> Option<String> {
    const INTERVAL_FULL_RANGE: i32 = 0x7FFF;
    const INTERVAL_FULL_PRECISION: i32 = 0xFFFF;
    /// The field types of `utils/datetime.h`, whose numbers are their bits in a range.
    const FIELDS: [(i32, &str); 6] = [
        (2, "year"),
        (1, "month"),
        (3, "day"),
        (10, "hour"),
        (11, "minute"),
        (12, "second"),
    ];
    let (range, precision) = (modifier >> 16, modifier & INTERVAL_FULL_PRECISION);
    let mut text = String::new();
    if range != INTERVAL_FULL_RANGE {
        let mut fields = FIELDS.iter().filter(|(bit, _)| range & 1 << bit != 0);
        text = format!(" {}", fields.next()?.1);
        if let Some((_, last)) = fields.next_back() {
            text += &format!(" to {last}");
        }
    }
    if precision != INTERVAL_FULL_PRECISION {
        text += &format!("({precision})");
    }
    Some(text)
}

/// Prints what the `TYPMOD_GET_*` macros of `liblwgeom.h` read. From the top, that is a signed
/// `SRID` in 21 bits, the `TYPE` in six, `Z` and `M`.
fn postgis_modifier(modifier: i32) -> Option<String> {
    const KINDS: &str = "Geometry Point LineString Polygon MultiPoint MultiLineString \
        MultiPolygon GeometryCollection CircularString CompoundCurve CurvePolygon MultiCurve \
        MultiSurface PolyhedralSurface Triangle Tin";
    if modifier == 0 {
        return Some(String::new());
    }
    let kind = KINDS.split(' ').nth(modifier as usize >> 2 & 0x3F)?;
    let dimensions = ["", "M", "Z", "ZM"][modifier as usize & 3];
    Some(match modifier << 3 >> 11 {
        0 => format!("({kind}{dimensions})"),
        srid => format!("({kind}{dimensions},{srid})"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(oid: u32, schema: &str, name: &str, output: Option<&str>) -> TypeName {
        TypeName {
            oid: Oid(oid),
            schema: schema.into(),
            name: name.into(),
            array: false,
            modifier_output: output.map(Name::from),
        }
    }

    fn text(name: &TypeName, modifier: Option<i32>) -> String {
        let mut out = Vec::new();
        name.write(
            modifier,
            !name.is_visible(&["public".into()]),
            Major::NEWEST,
            &mut out,
        );
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn built_in_types_take_their_sql_names() {
        let bpchar = named(BPCHAROID, "pg_catalog", "bpchar", Some("bpchartypmodout"));
        assert_eq!(text(&bpchar, None), "character");
        assert_eq!(text(&bpchar, Some(-1)), "bpchar");
        assert_eq!(text(&bpchar, Some(7)), "character(3)");
        let numeric = named(
            NUMERICOID,
            "pg_catalog",
            "numeric",
            Some("numerictypmodout"),
        );
        assert_eq!(text(&numeric, Some(329_730)), "numeric(5,-2)");
        let interval = named(
            INTERVALOID,
            "pg_catalog",
            "interval",
            Some("intervaltypmodout"),
        );
        assert_eq!(
            text(&interval, Some(470_286_339)),
            "interval day to second(3)"
        );
        let mut stamps = named(
            TIMESTAMPTZOID,
            "pg_catalog",
            "timestamptz",
            Some("timestamptztypmodout"),
        );
        stamps.array = true;
        assert_eq!(text(&stamps, Some(2)), "timestamp(2) with time zone[]");
    }

    #[test]
    fn other_types_are_qualified_unless_the_path_finds_them() {
        let vector = named(20_000, "public", "vector", None);
        assert_eq!(text(&vector, Some(3)), "vector(3)");
        assert_eq!(
            text(&named(20_000, "public", "path", None), None),
            "public.path"
        );
        let geometry = named(20_000, "GIS", "geometry", Some("postgis_typmod_out"));
        assert_eq!(
            text(&geometry, Some(1_107_462)),
            "\"GIS\".geometry(PointZ,4326)"
        );
        assert!(!named(20_000, "public", "cube", Some("cube_typmod_out")).knows_modifier(1));
    }
}
