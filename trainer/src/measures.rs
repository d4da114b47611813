//! The metrics that a host declares in its reports, each with the way in which it aggregates.

use std::collections::BTreeMap;

use rollcage_proto::v1::Report;
use rollcage_proto::v1::measure::Aggregate;
use rollcage_telemetry::Metrics;

use crate::Split;

/// A name aggregates as its first measure says.
pub(crate) fn aggregate<'a>(split: Split, reports: impl Iterator<Item = &'a Report>) -> Metrics {
    let mut by_name = BTreeMap::new();
    for measure in reports.flat_map(|report| &report.measures) {
        let (_, values) = by_name.entry(&measure.name).or_insert((measure.aggregate(), Vec::new()));
        values.push(measure.value);
    }
    let prefix = match split {
        Split::Train => "train",
        Split::Eval => "eval",
    };
    let metric = |(name, (aggregate, values)): (&String, (Aggregate, Vec<f64>))| {
        let count = values.len() as f64;
        let values = values.into_iter();
        let value = match aggregate {
            Aggregate::Mean => values.sum::<f64>() / count,
            Aggregate::Sum => values.sum(),
            Aggregate::Min => values.fold(f64::INFINITY, f64::min),
            Aggregate::Max => values.fold(f64::NEG_INFINITY, f64::max),
        };
        (format!("{prefix}/{name}"), value)
    };
    by_name.into_iter().map(metric).collect()
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::Measure;

    use super::*;

    #[test]
    fn each_measure_aggregates_as_it_says() {
        let kinds = [Aggregate::Max, Aggregate::Mean, Aggregate::Min, Aggregate::Sum];
        let reports = [1.0, -2.0, 7.0].map(|value| {
            let measure = |kind: Aggregate| Measure {
                name: format!("{kind:?}"),
                value,
                aggregate: kind.into(),
            };
            Report { measures: kinds.map(measure).into(), ..Default::default() }
        });
        let expected =
            [("eval/Max", 7.0), ("eval/Mean", 2.0), ("eval/Min", -2.0), ("eval/Sum", 6.0)];
        let expected = Metrics::from(expected.map(|(name, value)| (name.to_owned(), value)));
        assert_eq!(aggregate(Split::Eval, reports.iter()), expected);
    }
}
