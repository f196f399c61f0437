package main

import (
	"bytes"
	"fmt"
	"image"
	"image/color"
	"image/jpeg"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/residency/residency/examples/support/testdev"
)

// convert runs the program on a file, and decodes what it writes to a name.
func convert(t *testing.T, file []byte, steps int, name string) (img image.Image, format string) {
	t.Helper()
	out := filepath.Join(t.TempDir(), name)
	testdev.OK(t, run(t.Context(), []string{"-backend=sim", fmt.Sprint("-steps=", steps), "-in", writeFile(t, file), "-out", out}, io.Discard))
	img, format, err := image.Decode(bytes.NewReader(testdev.Must(os.ReadFile(out))(t)))
	testdev.OK(t, err)
	return img, format
}

func TestEveryOrientationComesOutUpright(t *testing.T) {
	// The stored picture has two rows of three grey blocks, abc over def.
	const block, shade = 8, 40
	stored := image.NewGray(image.Rect(0, 0, 3*block, 2*block))
	for i := range stored.Pix {
		stored.Pix[i] = uint8(shade * (i/stored.Stride/block*3 + i%stored.Stride/block))
	}
	var photo bytes.Buffer
	testdev.OK(t, jpeg.Encode(&photo, stored, nil))
	for orientation, want := range []string{
		"abc def ", "abc def ", "cba fed ", "fed cba ", "def abc ", "ad be cf ", "da eb fc ", "fc eb da ", "cf be ad ", "abc def ",
	} {
		for _, tiff := range []string{
			"MM\x00*\x00\x00\x00\x08\x00\x01\x01\x12\x00\x03\x00\x00\x00\x01\x00%c\x00\x00\x00\x00\x00\x00",
			"II*\x00\x08\x00\x00\x00\x01\x00\x12\x01\x03\x00\x01\x00\x00\x00%c\x00\x00\x00\x00\x00\x00\x00",
		} {
			exif := fmt.Appendf(nil, "\xff\xe1\x00\x22Exif\x00\x00"+tiff, orientation)
			img, _ := convert(t, slices.Insert(bytes.Clone(photo.Bytes()), 2, exif...), 0, "out.png")
			var got []byte
			for y := block / 2; y < img.Bounds().Dy(); y += block {
				for x := block / 2; x < img.Bounds().Dx(); x += block {
					grey, _, _, _ := img.At(x, y).RGBA()
					got = append(got, 'a'+byte((grey>>8+shade/2)/shade))
				}
				got = append(got, ' ')
			}
			if string(got) != want {
				t.Errorf("orientation %d in %.2s: got %q, want %q", orientation, tiff, got, want)
			}
		}
	}
}

func TestTheExtensionDecidesTheFormat(t *testing.T) {
	invisible := encodePNG(t, image.NewNRGBA(image.Rect(0, 0, 8, 8)))
	for name, want := range map[string]string{"x.png": "png", "x.jpg": "jpeg", "x.png.JPEG": "jpeg"} {
		img, got := convert(t, invisible, 1, name)
		if got != want {
			t.Errorf("%s is a %s", name, got)
		}
		if r, _, _, _ := img.At(0, 0).RGBA(); want == "jpeg" && r < 0xfe00 {
			t.Errorf("%s shows transparency as %v, not white", name, img.At(0, 0))
		}
	}
	dir := t.TempDir()
	for _, name := range []string{"x.gif", "x"} {
		wantFailure(t, run(t.Context(), []string{"-backend=sim", "-out", filepath.Join(dir, name)}, io.Discard), errFormat, 2)
		wantEmpty(t, dir)
	}
}

func TestStraightAlphaIsKeptExactly(t *testing.T) {
	r := image.Rect(0, 0, 4, 4)
	for _, want := range []color.NRGBA{{200, 100, 50, 8}, {200, 100, 50, 1}, {200, 100, 50, 0}} {
		deep := image.NewNRGBA64(r)
		for i := range deep.Pix {
			deep.Pix[i] = []uint8{want.R, want.G, want.B, want.A}[i/2%4]
		}
		for _, in := range []image.Image{
			&image.NRGBA{Pix: bytes.Repeat([]byte{want.R, want.G, want.B, want.A}, 16), Stride: 16, Rect: r},
			image.NewPaletted(r, color.Palette{want}), deep,
		} {
			if img, _ := convert(t, encodePNG(t, in), 3, "out.png"); img.At(1, 2) != want {
				t.Errorf("%v in a %T became %v", want, in, img.At(1, 2))
			}
		}
	}
}

func TestHiddenColoursDoNotBleed(t *testing.T) {
	in := &image.NRGBA{Pix: []uint8{200, 100, 50, 255, 0, 255, 0, 0}, Stride: 8, Rect: image.Rect(0, 0, 2, 1)}
	if img, _ := convert(t, encodePNG(t, in), 1, "out.png"); img.At(1, 0) != (color.NRGBA{200, 100, 50, 64}) {
		t.Errorf("got %v", img.At(1, 0))
	}
}
