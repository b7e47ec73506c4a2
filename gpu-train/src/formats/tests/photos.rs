//! JPEG and PNG. `fixtures/make.py` writes the files that the `image` crate cannot.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};

use super::*;

const SAVED: [&[u8]; 5] = [
    include_bytes!("fixtures/progressive.jpg"),
    include_bytes!("fixtures/cmyk.jpg"),
    include_bytes!("fixtures/palette.png"),
    include_bytes!("fixtures/turned.jpg"),
    include_bytes!("fixtures/turned.png"),
];
const QUARTERS: [[u8; 3]; 4] = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255; 3]];

/// The white quarter is transparent black.
fn quarters() -> DynamicImage {
    let pixel = |x, y| match QUARTERS[(y / 16 * 2 + x / 24) as usize] {
        [255, 255, 255] => Rgba([0; 4]),
        [red, green, blue] => Rgba([red, green, blue, 255]),
    };
    RgbaImage::from_fn(48, 32, pixel).into()
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[track_caller]
fn assert_corners(bytes: &[u8], expected: [[u8; 3]; 4]) {
    let photo = Photo::decode(bytes).unwrap();
    let pixels = photo.centre(8, 1.0);
    let corners = [0, 7, 56, 63].map(|at| pixels.as_chunks::<3>().0[at]);
    let is_close =
        corners.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| a.abs_diff(*b) < 6);
    assert!(photo.size() == [32, 48] && is_close, "{:?}, {corners:?}", photo.size());
}

#[test]
fn every_kind_of_image_comes_out_as_a_viewer_shows_it() {
    SAVED.into_iter().for_each(|bytes| assert_corners(bytes, QUARTERS));
    assert_corners(&encoded(quarters(), ImageFormat::Png), QUARTERS);
    assert_corners(&encoded(quarters().to_rgba16(), ImageFormat::Png), QUARTERS);
    let greys = [54, 182, 18, 0].map(|grey| [grey; 3]);
    assert_corners(&encoded(quarters().to_luma16(), ImageFormat::Png), greys);
    assert_corners(&encoded(quarters().to_luma8(), ImageFormat::Jpeg), greys);
    // As a phone appends a film.
    assert_corners(&[SAVED[0], b"\xff\xda and more"].concat(), QUARTERS);
}

#[test]
fn an_image_of_any_shape_gives_squares_that_the_seed_decides() {
    for (width, height) in [(1, 1), (1, 3000), (3000, 2), (37, 41)] {
        let image =
            RgbaImage::from_fn(width, height, |x, y| Rgba([(5 * x % 200) as u8, y as u8, 0, 255]));
        let photo = Photo::decode(&encoded(image, ImageFormat::Png)).unwrap();
        assert_eq!(photo.centre(9, 0.875).len(), 9 * 9 * 3);
        let parts = Vec::from_iter((0..50).map(|seed| photo.random_part(9, true, seed)));
        assert!(
            parts.iter().all(|part| part.len() == 9 * 9 * 3)
                && parts[7] == photo.random_part(9, true, 7)
        );
        assert_eq!(parts.iter().any(|part| *part != parts[0]), width * height > 1);
    }
}

#[test]
fn a_listing_names_stray_and_bad_files_without_decoding() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, png) = (folder.path(), encoded(quarters(), ImageFormat::Png));
    let (good, stray) =
        (save(folder, "cats/really-png.JPG", &png), save(folder, "cats/Thumbs.db", "x"));
    let Photos { files, skipped } = Photos::list(folder).unwrap();
    assert_eq!((files, skipped), (vec![good], vec![stray]));

    let mut huge = SAVED[0].to_vec();
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc2]).unwrap();
    huge[frame + 5..][..4].fill(0xf0);
    let bad: [(&[u8], _); 6] = [
        (&SAVED[3][..SAVED[3].len() - 40], "cut short"),
        (&png[..png.len() - 20], "cut short"),
        (&huge, "61680 x 61680"),
        (b"RIFF\0\0\0\0WEBPVP8 ", "WebP"),
        (b"<html>Not found", "a web page"),
        (b"", "empty"),
    ];
    for (index, (bytes, cause)) in bad.into_iter().enumerate() {
        let path = save(folder, &format!("dogs/{index}.jpg"), bytes);
        assert_refused(Photo::read(&path), &path, cause);
        assert_refused(Photos::list(folder), if index == 0 { &path } else { folder }, cause);
    }
}

#[test]
fn fuzzed_photos_can_be_cut() {
    fuzz(&SAVED.map(<[u8]>::to_vec), |bytes| {
        // A mutated size can be within the limit, and still slow.
        let size = imagesize::blob_size(bytes).map_err(|error| error.to_string())?;
        if size.width.saturating_mul(size.height) < 1 << 16 {
            assert_eq!(Photo::decode(bytes)?.centre(2, 1.0).len(), 12);
        }
        Ok(())
    });
}
