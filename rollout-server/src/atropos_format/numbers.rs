//! Numbers as Python clients write them.

use std::fmt;

use serde::de::{Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, de};

/// An integer, also from `1.0`, `true` or `"2"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Int(pub(crate) i64);

/// A finite number, also from `true` or `"0.5"`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Float(pub(crate) f64);

struct Number;

impl Visitor<'_> for Number {
    type Value = f64;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a finite number")
    }

    fn visit_u64<E>(self, value: u64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_i64<E>(self, value: i64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_f64<E>(self, value: f64) -> Result<f64, E> {
        Ok(value)
    }

    fn visit_bool<E>(self, value: bool) -> Result<f64, E> {
        Ok(u8::from(value).into())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<f64, E> {
        let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite());
        number.ok_or_else(|| E::invalid_value(Unexpected::Other("other text"), &self))
    }
}

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Number).map(Self)
    }
}

impl<'de> Deserialize<'de> for Int {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        let number = json.deserialize_any(Number)?;
        match number as i64 {
            whole if whole as f64 == number => Ok(Self(whole)),
            _ => Err(de::Error::invalid_value(Unexpected::Float(number), &"an integer")),
        }
    }
}
