//! The hardware that a SPEC such as `2xT4,A100-80:4x1g.10gb/3g.40gb` describes.

use std::str::FromStr;

use crate::models::{MODELS, Model};

pub(crate) const MOST_GPUS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub cards: Vec<Card>,
    text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub index: u32,
    pub model: &'static Model,
    pub numa_node: u32,
    /// MIG mode is on when there are any.
    pub mig_instances: Vec<&'static str>,
}

impl Card {
    /// The same for the same model at the same index, so that configs can name it.
    pub fn uuid(&self) -> String {
        let seed = u128::from(self.model.pci_device) << 16 | u128::from(self.index);
        format!("GPU-{}", format_uuid(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)))
    }

    pub fn pci_bus(&self) -> u32 {
        0x10 + 3 * self.index
    }
}

pub(crate) fn format_uuid(bits: u128) -> String {
    let hex = format!("{bits:032x}");
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl std::fmt::Display for Spec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut wanted = Vec::new();
        for part in text.split(',') {
            let (gpu, layout) =
                part.split_once(':').map_or((part, None), |(gpu, layout)| (gpu, Some(layout)));
            let (count, key) = counted(gpu)?;
            let model = MODELS
                .iter()
                .find(|model| model.key.eq_ignore_ascii_case(key))
                .ok_or_else(|| {
                    let keys: Vec<_> = MODELS.iter().map(|model| model.key).collect();
                    format!(
                        "there is no model {key:?}; write [Nx]MODEL with one of {}",
                        keys.join(", ")
                    )
                })?;
            let instances = layout.map_or(Ok(Vec::new()), |layout| mig_instances(model, layout))?;
            wanted.extend(std::iter::repeat_n((model, instances), count));
            if wanted.len() > MOST_GPUS {
                return Err(format!("a machine has at most {MOST_GPUS} GPUs"));
            }
        }
        // Larger machines have two sockets, with half the GPUs on each.
        let on_first_socket = wanted.len().div_ceil(2).max(2) as u32;
        let cards = (0..).zip(wanted).map(|(index, (model, mig_instances))| Card {
            index,
            model,
            numa_node: u32::from(index >= on_first_socket),
            mig_instances,
        });
        Ok(Self { cards: cards.collect(), text: text.split_whitespace().collect() })
    }
}

fn counted(text: &str) -> Result<(usize, &str), String> {
    let text = text.trim();
    match text
        .split_once(['x', 'X'])
        .filter(|(count, _)| count.bytes().all(|byte| byte.is_ascii_digit()))
    {
        None => Ok((1, text)),
        Some((count, name)) => match count.parse() {
            Ok(count @ 1..=MOST_GPUS) => Ok((count, name)),
            _ => Err(format!("the count in {text:?} must be from 1 to {MOST_GPUS}")),
        },
    }
}

fn mig_instances(model: &Model, layout: &str) -> Result<Vec<&'static str>, String> {
    if model.mig_profiles.is_empty() {
        return Err(format!("the {} has no MIG", model.key));
    }
    let mut instances = Vec::new();
    for part in layout.split('/') {
        let (count, name) = counted(part)?;
        let (name, most) =
            model.mig_profiles.iter().find(|(known, _)| *known == name).ok_or_else(|| {
                let names: Vec<_> = model.mig_profiles.iter().map(|(name, _)| *name).collect();
                format!(
                    "the {} has no MIG profile {name:?}; it has {}",
                    model.key,
                    names.join(", ")
                )
            })?;
        instances.extend(std::iter::repeat_n(*name, count));
        let slices: u32 =
            instances.iter().filter_map(|name| name.chars().next()?.to_digit(10)).sum();
        if slices > model.mig_slices()
            || instances.iter().filter(|it| *it == name).count() > *most as usize
        {
            return Err(format!("{layout:?} does not fit on one {}", model.key));
        }
    }
    Ok(instances)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_gives_cards_in_order_with_distinct_uuids() {
        let cards = "2xt4, A100-80:4x1g.10gb/3g.40gb".parse::<Spec>().unwrap().cards;
        let seen: Vec<_> = cards
            .iter()
            .map(|card| (card.index, card.model.key, card.mig_instances.len()))
            .collect();
        assert_eq!(seen, [(0, "T4", 0), (1, "T4", 0), (2, "A100-80", 5)]);
        assert_ne!(cards[0].uuid(), cards[1].uuid());
    }

    #[test]
    fn a_bad_spec_names_its_cause() {
        let cases = [
            ("", "no model"),
            ("H1000", "H100"),
            ("0xT4", "count"),
            ("64xT4,T4", "at most"),
            ("T4:1g.5gb", "no MIG"),
            ("H100:1g.5gb", "1g.10gb"),
            ("H100:4g.40gb/2x2g.20gb", "fit"),
        ];
        for (spec, cause) in cases {
            assert!(spec.parse::<Spec>().unwrap_err().contains(cause), "{spec}");
        }
    }
}
