//! Reads a trace, and holds it to Chrome's Trace Event Format.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

/// A process and a thread.
type Track = (u64, u64);

#[derive(Clone, Debug)]
pub struct Slice {
    pub name: String,
    pub track: String,
    pub start: f64,
    pub end: f64,
    pub details: Value,
}

pub struct Trace {
    pub processes: Vec<String>,
    pub slices: Vec<Slice>,
    /// Each with its name, and the slices at its tail and its head.
    pub arrows: Vec<(String, Slice, Slice)>,
    /// The bytes in use and cached, in the order of time.
    pub memory: Vec<(u64, u64)>,
}

#[track_caller]
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string")).to_owned()
}

fn track(event: &Value) -> Track {
    (event["pid"].as_u64().unwrap(), event["tid"].as_u64().unwrap())
}

fn time(event: &Value) -> f64 {
    event["ts"].as_f64().filter(|&time| time >= 0.0).unwrap_or_else(|| panic!("no time: {event}"))
}

impl Trace {
    pub fn read(path: &Path) -> Self {
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let of = |phase: &'static str| events.iter().filter(move |event| event["ph"] == phase);
        assert_eq!(
            ["M", "X", "s", "f", "C"].map(|phase| of(phase).count()).iter().sum::<usize>(),
            events.len()
        );

        // Metadata events name processes and threads.
        let (mut processes, mut threads) = (BTreeMap::new(), BTreeMap::new());
        for event in of("M") {
            let name = text(&event["args"]["name"]);
            match text(&event["name"]).as_str() {
                "process_name" => processes.insert(track(event).0, name),
                "thread_name" => threads.insert(track(event), name),
                other => panic!("{other} is no kind of metadata"),
            };
        }
        assert!(events.iter().all(|event| processes.contains_key(&track(event).0)));

        // Complete events of one thread must nest or be apart, and ours are apart.
        let mut tracks: BTreeMap<Track, Vec<Slice>> = BTreeMap::new();
        for event in of("X") {
            let (start, length) = (time(event), event["dur"].as_f64().unwrap());
            let earlier = tracks.entry(track(event)).or_default();
            assert!(length > 0.0 && earlier.last().is_none_or(|last| last.end < start), "{event}");
            let (name, track, details) =
                (text(&event["name"]), threads[&track(event)].clone(), event["args"].clone());
            earlier.push(Slice { name, track, start, end: start + length, details });
        }

        // A flow's two events share their id, category and name, and each lies within a slice.
        let enclosing = |event: &Value| {
            let mut slices = tracks[&track(event)].iter();
            slices
                .find(|slice| slice.start < time(event) && time(event) < slice.end)
                .unwrap()
                .clone()
        };
        let key = |event: &Value| {
            (event["id"].as_u64().unwrap(), text(&event["cat"]), text(&event["name"]))
        };
        let mut tails: BTreeMap<_, _> = of("s").map(|event| (key(event), event)).collect();
        assert_eq!((tails.len(), tails.len()), (of("s").count(), of("f").count()));
        let arrow = |head: &Value| {
            let tail = tails.remove(&key(head)).unwrap();
            assert!(head["bp"] == "e" && time(tail) < time(head), "{tail} {head}");
            (text(&head["name"]), enclosing(tail), enclosing(head))
        };
        let arrows = of("f").map(arrow).collect();

        // A counter's series are the numbers among its arguments.
        let mut points: Vec<_> =
            of("C").inspect(|event| assert_eq!(event["name"], "memory")).collect();
        points.sort_by(|a, b| time(a).total_cmp(&time(b)));
        let bytes = |event: &Value, series: &str| event["args"][series].as_u64().unwrap();
        Self {
            processes: processes.into_values().collect(),
            slices: tracks.into_values().flatten().collect(),
            arrows,
            memory: points
                .iter()
                .inspect(|event| assert!(bytes(event, "reserved") >= bytes(event, "in use")))
                .map(|event| (bytes(event, "in use"), bytes(event, "cached")))
                .collect(),
        }
    }

    pub fn named(&self, name: &str) -> Vec<&Slice> {
        self.slices.iter().filter(|slice| slice.name == name).collect()
    }
}
