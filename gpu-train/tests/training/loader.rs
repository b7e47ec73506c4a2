//! Datasets, samplers and loaders.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use gpu_tensor::{Device, Tensor};
use gpu_train::{Dataset, Error, Loader, Result, Sampler};

fn take(loader: &mut Loader<Vec<usize>>, count: usize) -> Vec<Vec<usize>> {
    (0..count).map(|_| loader.next_batch().unwrap()).collect()
}

fn by_length(epoch: u64) -> Vec<Vec<usize>> {
    vec![vec![0, 1, 2], vec![], vec![3 + epoch as usize % 2], vec![5, 6]]
}

#[test]
fn an_epoch_has_every_example_once_in_an_order_that_the_seed_decides() -> Result<()> {
    let shuffled = |seed| Sampler::batches_of(4).shuffle(seed);
    let mut loader = Loader::new(0..10, shuffled(1))?;
    let first = loader.epoch().collect::<Result<Vec<_>>>()?;
    assert_eq!(first.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2]);
    let mut all = first.concat();
    all.sort();
    assert!(all.into_iter().eq(0..10));
    assert_ne!(take(&mut loader, 3), first);
    assert_ne!(take(&mut Loader::new(0..10, shuffled(2))?, 3), first);

    let mut whole = Loader::new(0..10, shuffled(1).drop_last(true))?;
    assert_eq!(whole.epoch().collect::<Result<Vec<_>>>()?, first[..2]);
    Ok(())
}

#[test]
fn workers_and_seeking_change_no_batch() -> Result<()> {
    let sized = Sampler::batches_of(3).shuffle(0);
    for sampler in [sized.clone(), sized.drop_last(true), Sampler::choosing(by_length).shuffle(0)] {
        let expected = take(&mut Loader::new(0..7, sampler.clone())?, 12);
        for (workers, stop) in [(0, 4), (1, 3), (2, 5), (5, 7)] {
            let new = || Loader::new(0..7, sampler.clone()).map(|loader| loader.prefetch(workers));
            let (mut before, mut after) = (new()?, new()?);
            let start = take(&mut before, stop);
            after.seek(before.position());
            assert_eq!([start, take(&mut after, 12 - stop)].concat(), expected);
        }
    }
    Ok(())
}

#[test]
fn a_position_holds_at_another_batch_size() -> Result<()> {
    let mut small = Loader::new(0..7, Sampler::batches_of(2))?;
    take(&mut small, 2);
    for (drop_last, expected) in [(false, vec![4, 5, 6]), (true, vec![0, 1, 2, 3])] {
        let mut large = Loader::new(0..7, Sampler::batches_of(4).drop_last(drop_last))?;
        large.seek(small.position());
        assert_eq!(large.next_batch()?, expected);
    }
    Ok(())
}

/// Counts its fetches. Example 5 is an error, and example 7 a panic.
#[derive(Default)]
struct Faulty(AtomicUsize);

impl Dataset for Faulty {
    type Item = usize;

    fn len(&self) -> usize {
        100
    }

    fn get(&self, index: usize) -> Result<usize> {
        self.0.fetch_add(1, SeqCst);
        assert!(index != 7, "example {index} is cursed");
        if index == 5 { Err(Error::data(Path::new("5.png"), "it is cut short")) } else { Ok(index) }
    }
}

#[test]
fn workers_stay_a_bounded_way_ahead_and_their_faults_surface_in_order() -> Result<()> {
    let dataset = Arc::new(Faulty::default());
    let mut loader = Loader::new(dataset.clone(), Sampler::batches_of(1))?.prefetch(1);
    loader.next_batch()?;
    std::thread::sleep(Duration::from_millis(100));
    assert!(dataset.0.load(SeqCst) <= 3);
    assert_eq!(
        loader.epoch().map(|batch| batch.is_ok()).collect::<Vec<_>>(),
        [true, true, true, true, false]
    );
    assert_eq!(loader.next_batch().unwrap_err().to_string(), "5.png: it is cut short");

    let mut loader =
        Loader::new(dataset, Sampler::choosing(|_| vec![vec![1], vec![7]]))?.prefetch(2);
    assert_eq!(loader.next_batch()?, [1]);
    assert!(loader.next_batch().unwrap_err().to_string().contains("example 7 is cursed"));
    Ok(())
}

#[test]
fn a_sampler_that_can_give_no_batch_is_an_error() {
    for (len, sampler, cause) in [
        (0, Sampler::batches_of(1), "empty"),
        (3, Sampler::batches_of(0), "at least one"),
        (3, Sampler::batches_of(4).drop_last(true), "less than one batch"),
        (3, Sampler::choosing(|_| vec![vec![]]), "no batch was chosen"),
        (3, Sampler::choosing(by_length), "index 3 was chosen, of 3"),
    ] {
        let error = Loader::new(0..len, sampler).and_then(|mut loader| loader.next_batch());
        assert!(error.unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn rows_on_a_device_stay_together() -> Result<()> {
    let x = Tensor::arange(6, &Device::cpu().open()?)?;
    let sampler = Sampler::batches_of(4).shuffle(3);
    let expected = Loader::new(0..6, sampler.clone())?.next_batch()?;
    let [x, y] = Loader::on_device([x.clone(), (x * 10)?], sampler.clone())?.next_batch()?;
    assert!(x.to_vec::<i64>()?.into_iter().map(|x| x as usize).eq(expected));
    assert_eq!((&x * 10)?.to_vec::<i64>()?, y.to_vec::<i64>()?);
    assert!(Loader::on_device([x, y.narrow(0, 0, 3)?], sampler).is_err());
    Ok(())
}

/// After burn#4792.
#[test]
fn a_dropped_loader_has_returned_all_its_memory() -> Result<()> {
    let device = Device::cpu().open()?;
    let before = device.memory().live;
    for _ in 0..20 {
        let theirs = device.clone();
        let collate = move |_| {
            let batch = Tensor::from_slice(&[0f32; 1024], &[1024], &theirs)?;
            std::thread::sleep(Duration::from_millis(2));
            Ok(batch)
        };
        Loader::collating(0..100, Sampler::batches_of(1), collate)?.prefetch(3).next_batch()?;
        assert_eq!(device.memory().live, before);
    }
    Ok(())
}

/// Each example is its index and its seed.
struct Seeds;

impl Dataset for Seeds {
    type Item = (usize, u64);

    fn len(&self) -> usize {
        6
    }

    fn get(&self, index: usize) -> Result<Self::Item> {
        Ok((index, 0))
    }

    fn get_seeded(&self, index: usize, seed: u64) -> Result<Self::Item> {
        Ok((index, seed))
    }
}

#[test]
fn an_example_is_seeded_by_the_run_and_the_epoch_and_not_by_its_batch_or_worker() -> Result<()> {
    let two_epochs = |seed, batch, workers| -> Result<Vec<_>> {
        let mut loader = Loader::new(Arc::new(Seeds), Sampler::batches_of(batch).shuffle(seed))?
            .prefetch(workers);
        Ok((0..12 / batch).map(|_| loader.next_batch()).collect::<Result<Vec<_>>>()?.concat())
    };
    assert_eq!(two_epochs(1, 2, 0)?, two_epochs(1, 3, 2)?);
    let seeds =
        [two_epochs(1, 2, 0)?, two_epochs(2, 2, 0)?].concat().into_iter().map(|(_, seed)| seed);
    assert_eq!(std::collections::BTreeSet::from_iter(seeds).len(), 24);
    Ok(())
}
