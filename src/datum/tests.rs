//! Printing without a server: samples from real ones, damaged samples, and what SQL cannot store.
//! `tests/types.rs` compares far more values with native decoding.

use std::sync::Arc;

use super::*;
use crate::wal::{Major, Oid};

const VARLENA: TypeLayout = TypeLayout::new(-1, b'i');

/// A `(int2, text, timestamptz, enum[], numeric)` from a real server.
const DOCKET: &str = "ffffffff43620000ffffffff00000500020018000100116120226222205c000000000000\
    0040e9d4d5b002004301000000200000003462000002000000010000000100000000000000386200000f008101008813";

struct NoNames;

impl ObjectNames for NoNames {
    fn name(&self, _: ObjectKind, _: Oid) -> Option<Vec<u8>> {
        None
    }
}

fn print_in(major: Major, ty: &Type, value: &[u8]) -> Result<String> {
    // The buffer is shared with other values, which must neither change nor be looked at.
    const BEFORE: &[u8] = b"\"10";
    let context = Context {
        major,
        names: &NoNames,
    };
    let mut out = BEFORE.to_vec();
    let result = ty.print(value, &context, &mut out);
    let text = out.strip_prefix(BEFORE).expect("earlier text was changed");
    result.map(|()| String::from_utf8_lossy(text).into_owned())
}

fn print(ty: &Type, value: &[u8]) -> Result<String> {
    // The samples are from servers of this major.
    print_in(Major(18), ty, value)
}

fn unhex(text: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

fn of(layout: TypeLayout, shape: Shape) -> Arc<Type> {
    Arc::new(Type { layout, shape })
}

/// Returns the type with this output function.
fn scalar(symbol: &str) -> Arc<Type> {
    let scalar = Scalar::with_output_function(symbol.as_bytes()).expect(symbol);
    of(VARLENA, Shape::Scalar(scalar))
}

fn array(element: Arc<Type>) -> Arc<Type> {
    let delimiter = b',';
    of(VARLENA, Shape::Array { element, delimiter })
}

fn live(ty: Arc<Type>) -> Field {
    Field::Live { ty, missing: None }
}

fn samples() -> Vec<(Arc<Type>, Vec<u8>, &'static str)> {
    let lines = include_str!("samples.tsv").lines();
    let scalars = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| {
            let [symbol, stored, text] = line.split('\t').collect::<Vec<_>>().try_into().unwrap();
            (scalar(symbol), stored, text)
        });

    let int4 = of(TypeLayout::INT4, Shape::Scalar(Scalar::Int4));
    let labels = [(Oid(0x6238), "in part".into())].into_iter().collect();
    let altered_docket = vec![
        Field::Dropped(TypeLayout::new(2, b's')),
        live(scalar("textout")),
        Field::Dropped(TypeLayout::new(8, b'd')),
        live(array(of(TypeLayout::INT4, Shape::Enum(labels)))),
        Field::Live {
            ty: scalar("numeric_out"),
            missing: Some(unhex("0080")),
        },
        live(int4.clone()),
        Field::Live {
            ty: int4.clone(),
            missing: Some(unhex("07000000")),
        },
    ];
    let containers = [
        (
            array(int4.clone()),
            "020000002800000017000000020000000200000001000000010000000700000000000000010000000200000003000000",
            "{{1,2},{3,NULL}}",
        ),
        (
            array(int4.clone()),
            "01000000000000001700000002000000000000000100000002000000",
            "[0:1]={1,2}",
        ),
        (
            of(VARLENA, Shape::Composite(altered_docket)),
            DOCKET,
            r#"("a ""b"" \\","{""in part"",NULL}",1.50,,7)"#,
        ),
        (
            of(VARLENA, Shape::Range(scalar("textout"))),
            "476200000522055c00",
            r#"("""","\\")"#,
        ),
        (
            of(VARLENA, Shape::Multirange(int4)),
            "63110000060000000400000008000000080000001c000080080000000802020202120000010000000300000004000000\
             0600000007000000090000000a0000000c0000000d0000000f000000",
            "{(,1),[3,4),[6,7),[9,10),[12,13),[15,)}",
        ),
    ];
    let all = scalars.chain(containers);
    all.map(|(ty, stored, text)| (ty, unhex(stored), text))
        .collect()
}

#[test]
fn samples_print_as_the_server_printed_them() {
    for (ty, stored, text) in samples() {
        assert_eq!(print(&ty, &stored).as_deref(), Ok(text), "{ty:?}");
    }
}

#[test]
fn damaged_values_never_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for (ty, stored, _) in samples() {
        for length in 0..stored.len() {
            refused += usize::from(print(&ty, &stored[..length]).is_err());
            for byte in [0, 0x80, 0xFF, rng.u8(..)] {
                let mut damaged = stored.clone();
                damaged[length] = byte;
                refused += usize::from(print(&ty, &damaged).is_err());
            }
        }
    }
    assert!(refused > 1000, "only {refused} were refused");
}

#[test]
fn a_float_is_never_printed_as_the_point_halfway_to_the_next() {
    let float8 = |value: f64| print(&scalar("float8out"), &value.to_le_bytes()).unwrap();
    let float4 = |value: f32| print(&scalar("float4out"), &value.to_le_bytes()).unwrap();
    assert_eq!(float8(1e23), "9.999999999999999e+22");
    assert_eq!(float8(1e22), "1e+22");
    assert_eq!(float4(33_554_448.0), "3.3554448e+07");
    assert_eq!(float4(-9e9), "-8.999999e+09");
}

#[test]
fn the_same_bytes_print_differently_in_different_majors() {
    let longest = unhex("ffffffffffffff7fffffff7fffffff7f");
    let interval = |major| print_in(major, &scalar("interval_out"), &longest).unwrap();
    assert_eq!(
        interval(Major(16)),
        "178956970 years 7 mons 2147483647 days 2562047788:00:54.775807"
    );
    assert_eq!(interval(Major(17)), "infinity");
}

#[test]
fn documents_deeper_than_any_stack_are_printed() {
    const DEPTH: u32 = 100_000;
    let level = |inside: u32| [0x4000_0001, 0x5000_0000 | (inside * 8 + 4)];
    let words = (0..DEPTH).rev().flat_map(level).chain([0x4000_0000]);
    let stored: Vec<u8> = words.flat_map(u32::to_le_bytes).collect();
    let expected = ["[", "]"].map(|bracket| bracket.repeat(DEPTH as usize + 1));
    assert!(print(&scalar("jsonb_out"), &stored) == Ok(expected.concat()));
}

#[test]
fn a_jsonpath_whose_operands_are_shared_is_refused() {
    // Each sum takes the next one twice, which would print 2^64 terms.
    let sums = [14, 0, 16, 16].repeat(64);
    let words = [1].into_iter().chain(sums).chain([27, 0]);
    let stored: Vec<u8> = words.flat_map(u32::to_le_bytes).collect();
    let error = Malformed("a jsonpath value is corrupt");
    assert_eq!(print(&scalar("jsonpath_out"), &stored), Err(error));
}

#[test]
fn containers_nest_only_so_deep() {
    let (mut ty, mut stored) = (scalar("textout"), Vec::new());
    for _ in 0..200 {
        let header = [1, 0, 0, 1, 1, (stored.len() as u32 + 4) << 2];
        stored = header
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .chain(stored)
            .collect();
        ty = array(ty);
    }
    assert_eq!(
        print(&ty, &stored),
        Err(Malformed("a value is nested too deeply"))
    );
}

/// The expected bytes follow `vector_send`, `halfvec_send`, `sparsevec_send` and `LWGEOM_send`.
#[test]
fn the_types_of_extensions_that_no_test_server_has_are_sent_in_binary() {
    let conversion = Conversion::new(Encoding::UTF8, Encoding::UTF8).unwrap();
    for (symbol, text, sent) in [
        ("vector_send", "[1,-0.5]", "000200003f800000bf000000"),
        (
            "halfvec_send",
            "[1,-5.9604645e-08,65504]",
            "000300003c0080017bff",
        ),
        (
            "sparsevec_send",
            "{1:2,3:-0.5}/5",
            "000000050000000200000000000000000000000240000000bf000000",
        ),
        ("LWGEOM_send", "01070000A0", "01070000a0"),
    ] {
        let (form, mut out) = (BinaryForm::of_scalar(symbol).unwrap(), Vec::new());
        form.send(text.as_bytes(), &[], conversion, &mut out)
            .unwrap();
        assert_eq!(out, unhex(sent), "{symbol}");
    }
}
