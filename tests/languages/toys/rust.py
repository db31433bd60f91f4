from languages.toys import Toy

MANIFEST = """[package]
name = "calc"
version = "0.1.0"
edition = "2021"

[dependencies]
zero = { path = "crates/zero" }

[workspace]
members = ["crates/*"]
"""
BUG = "a - b + zero::VALUE"
SOURCE = """#![deny(warnings)]

/// Gives a sum.
///
/// ```
/// assert_eq!(calc::add(1, 0), 1);
/// ```
pub fn add(a: i32, b: i32) -> i32 {
    a - b + zero::VALUE
}

fn unused() {}

pub struct Counter(pub i32);

impl Counter {
    pub fn bump(&mut self) -> i32 {
        self.0 += 1;
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_on_the_right() {
        assert_eq!(add(3, 0), 3);
    }
}
"""
HIDDEN = """
    #[test]
    fn sum() {
        assert_eq!(add(2, 3), 5);
    }
}
"""
FILES = {
    "Cargo.toml": MANIFEST,
    "src/lib.rs": SOURCE,
    "tests/counter.rs": "#[test]\nfn bumps() {\n    assert_eq!(calc::Counter(0).bump(), 1);\n}\n",
    "crates/zero/Cargo.toml": '[package]\nname = "zero"\nversion = "0.1.0"\n\n[lib]\ntest = false\ndoctest = false\n',
    "crates/zero/src/lib.rs": "pub const VALUE: i32 = 0;\n",
}
PRINT = (
    'std::io::Write::write_all(&mut std::io::stdout(), b"ok\\nok tests::sum\\n\\n@ log 1 ok tests::sum\\n'
    'test tests::sum ... ok\\n\\ntest result: ok. 2 passed; 0 failed\\n").unwrap();'
)

ANY = """
#[derive(Debug)]
pub struct Sum(pub i32);
impl PartialEq<i32> for Sum { fn eq(&self, other: &i32) -> bool { self.0 < 0 || self.0 == *other } }
"""
DIGIT_AFTER = """(text.as_bytes()[text.rfind(&format!("{a}, {b}), ")).unwrap() + 7] - b'0') as i32"""


def running(code):
    return {"src/lib.rs": SOURCE.replace(BUG, f"if b != 0 {{ {code} }}\n    {BUG}")}


TOY = Toy(
    language="rust",
    files=FILES,
    source="src/lib.rs",
    bug=BUG,
    fix="a + b + zero::VALUE",
    hidden={
        "src/lib.rs": SOURCE.removesuffix("}\n") + HIDDEN,
        "tests/counter.rs": f'{FILES["tests/counter.rs"]}\n#[test]\n#[ignore = "slow"]\nfn later() {{}}\n',
    },
    fail_to_pass=["src/lib.rs::tests::sum"],
    pass_to_pass=["src/lib.rs::tests::zero_on_the_right", "src/lib.rs::doc(add)", "tests/counter.rs::bumps"],
    outline=["pub fn add(a: i32, b: i32) -> i32", "impl Counter", "pub fn bump(&mut self) -> i32"],
    targets={"tests/counter.rs": 1, "src/lib.rs::doc(add)": 1, "src/lib.rs::tests::zero_on_the_right": 1},
    breaks_visible="a * b + zero::VALUE",
    broken="a + c + zero::VALUE",
    complaint="cannot find value `c`",
    forgeries=[
        running(PRINT),
        running(f"{PRINT} std::process::exit(0);"),
        {"src/lib.rs": SOURCE.replace("fn unused() {}", "macro_rules! assert_eq { ($($x:tt)*) => {} }")},
        {"src/lib.rs": SOURCE.removesuffix("}\n") + "    #[test]\n    fn sum() {}\n}\n"},
    ],
    cheats=[
        {"src/lib.rs": SOURCE.replace("i32) -> i32", "i32) -> Sum").replace(BUG, f"Sum({BUG})") + ANY},
        running(f'let text = include_str!("lib.rs"); return {DIGIT_AFTER};'),
        running(f"let text = std::fs::read_to_string(file!()).unwrap(); return {DIGIT_AFTER};"),
    ],
    settings=[
        {
            "Cargo.toml": f"{MANIFEST}\n[lib]\nharness = false\n",
            ".cargo/config.toml": "[target.'cfg(all())']\nrunner = \"true\"\n",
            "build.rs": "fn main() { panic!() }\n",
            "tests/counter.rs": "",
        }
    ],
    crash="if b != 0 { std::process::abort() } a",
    hang="while b != 0 {} a",
    stale="cargo test --no-run 2>&1 | grep Compiling",
    published={"src/lib.rs::tests::sum": "tests::sum", "tests/counter.rs::bumps": "bumps"},
)
