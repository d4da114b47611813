//! Evaluates arithmetic in LaTeX, so that `\frac{1}{\sqrt2}` and `\frac{\sqrt2}{2}` can be seen to
//! agree. It works in floating point, where a tower of exponents is merely infinite.

use std::f64::consts::PI;

use super::extract::braced;

/// Whether both have values, and the same ones wherever their variables are tried.
pub(super) fn agree(a: &str, b: &str, tolerance: f64) -> bool {
    // Words and names are not products.
    let is_formula = |text: &str| !text.chars().all(|c| c.is_alphabetic() || c == ' ');
    let agree_at = |point| match (value(a, point), value(b, point)) {
        (Some(a), Some(b)) => {
            a.is_finite() && b.is_finite() && (a - b).abs() <= tolerance * b.abs()
        }
        _ => false,
    };
    is_formula(a) && is_formula(b) && [0.7, 2.3].into_iter().all(agree_at)
}

fn value(text: &str, point: f64) -> Option<f64> {
    let mut parser = Parser { rest: text, point };
    parser.sum().filter(|_| parser.rest.trim().is_empty())
}

struct Parser<'a> {
    rest: &'a str,
    /// Decides the variables' values.
    point: f64,
}

impl Parser<'_> {
    fn eat(&mut self, tokens: &[&str]) -> bool {
        let rest = tokens.iter().find_map(|token| self.rest.trim_start().strip_prefix(token));
        rest.map(|rest| self.rest = rest).is_some()
    }

    fn sum(&mut self) -> Option<f64> {
        let mut sum = self.product()?;
        while self.rest.trim_start().starts_with(['+', '-']) {
            sum += self.product()?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<f64> {
        let mut product = self.signed()?;
        loop {
            if self.eat(&["*", r"\cdot", r"\times"]) {
                product *= self.signed()?;
            } else if self.eat(&["/", r"\div"]) {
                product /= self.signed()?;
            } else if self
                .rest
                .trim_start()
                .starts_with(|c: char| c.is_alphabetic() || "(\\√".contains(c))
            {
                product *= self.power()?;
            } else {
                return Some(product);
            }
        }
    }

    fn signed(&mut self) -> Option<f64> {
        let sign = if self.eat(&["-"]) { -1.0 } else { 1.0 };
        self.eat(&["+"]);
        Some(sign * self.power()?)
    }

    fn power(&mut self) -> Option<f64> {
        let base = self.atom()?;
        Some(if self.eat(&["^"]) { base.powf(self.signed()?) } else { base })
    }

    fn enclosed(&mut self, closing: &str) -> Option<f64> {
        self.sum().filter(|_| self.eat(&[closing]))
    }

    fn atom(&mut self) -> Option<f64> {
        self.rest = self.rest.trim_start();
        if let Some((inside, rest)) = braced(self.rest) {
            self.rest = rest;
            value(inside, self.point)
        } else if self.eat(&["("]) {
            self.enclosed(")")
        } else if self.eat(&[r"\frac"]) {
            Some(self.atom()? / self.atom()?)
        } else if self.eat(&[r"\sqrt", "sqrt", "√"]) {
            let degree = if self.eat(&["["]) { self.enclosed("]")? } else { 2.0 };
            Some(self.atom()?.powf(degree.recip()))
        } else if self.eat(&[r"\pi", "pi", "π"]) {
            Some(PI)
        } else if let Some(letter) = self.rest.bytes().next().filter(u8::is_ascii_alphabetic) {
            self.rest = &self.rest[1..];
            Some(self.point + (f64::from(letter) * self.point).sin().abs())
        } else {
            let end = self.rest.find(|c: char| !c.is_ascii_digit() && c != '.');
            let (number, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
            self.rest = rest;
            number.parse().ok()
        }
    }
}
