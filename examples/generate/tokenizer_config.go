package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

// A tokenizerConfig is tokenizer_config.json, with which transformers overrides tokenizer.json.
type tokenizerConfig struct {
	Class       string `json:"tokenizer_class"`
	PrefixSpace *bool  `json:"add_prefix_space"`
	Legacy      bool
	Added       map[int]marker `json:"added_tokens_decoder"`

	named map[string]json.RawMessage // every setting, for those such as pad_token that name markers
}

// These name markers. They are too many to be fields, so namedMarkers follows them.
const markerSettings = "*_token extra_special_tokens additional_special_tokens"

// The harmless settings of tokenizer_config.json, a line for each reason. They are about the
// file's origin, chats, or padding and truncation, which are off unless a caller asks; they are not
// read for a tokenizer.json of byte pairs, like add_bos_token and add_eos_token; or they are
// switched off.
const harmlessInTokenizerConfig = markerSettings + `
	_* backend name_or_path is_local local_files_only from_slow use_fast *_file processor_class tokenizer_type vocab_size
	chat_template use_default_system_prompt response_template response_schema
	model_max_length max_length max_len padding_side truncation_* stride pad_to_multiple_of pad_token_type_id model_input_names
	clean_up_tokenization_spaces spaces_between_special_tokens sp_model_kwargs errors trim_offsets
	split_special_tokens=false fix_mistral_regex=false model_specific_special_tokens={}`

// override changes f as the other files of the tokenizer say.
func (f *tokenizerFile) override(dir string) error {
	var c tokenizerConfig
	path := filepath.Join(dir, "tokenizer_config.json")
	if err := unlessMissing(cmp.Or(readSettings(path, &c, harmlessInTokenizerConfig), readJSON(path, &c.named))); err != nil {
		return err
	}
	var older map[string]int
	if c.Added == nil { // before added_tokens_decoder, these two files had the markers
		names := filepath.Join(dir, "special_tokens_map.json")
		if err := cmp.Or(
			unlessMissing(cmp.Or(readSettings(names, new(struct{}), markerSettings), readJSON(names, &c.named))),
			unlessMissing(readJSON(filepath.Join(dir, "added_tokens.json"), &older)),
		); err != nil {
			return err
		}
	}
	named, err := c.namedMarkers()
	if err != nil {
		return fmt.Errorf("%w: %s: %w", errModel, dir, err)
	}
	if c.Added == nil {
		c.Added = map[int]marker{}
		for text, id := range older {
			c.Added[id] = marker{Content: text, Special: slices.ContainsFunc(named, func(m marker) bool { return m.Content == text })}
		}
		for _, m := range f.Added {
			c.Added[m.ID] = m
		}
	}
	implied, err := c.applyClass(f)
	if err != nil {
		return fmt.Errorf("%w: %s: %w", errModel, path, err)
	}
	for _, id := range slices.Sorted(maps.Keys(c.Added)) {
		f.Added = append(f.Added, c.Added[id])
	}
	f.Added = slices.Concat(f.Added, named, implied)
	return nil
}

// applyClass gives f the steps of its tokenizer_class, and returns the markers that the class
// names by default. In transformers, a model's own class builds those steps anew, and keeps only the
// pieces, the merges and the post-processor of tokenizer.json.
func (c tokenizerConfig) applyClass(f *tokenizerFile) (implied []marker, _ error) {
	var defaults map[string]string
	switch class := strings.TrimSuffix(c.Class, "Fast"); {
	case class == "" || class == "TokenizersBackend" || class == "PreTrainedTokenizer":
		return nil, nil
	case class == "LlamaTokenizer" && (f.Splitter.has("ByteLevel") || f.Decoder.has("ByteLevel")): // a common mislabel
		return nil, nil
	case class == "LlamaTokenizer":
		f.Splitter = &stage{Type: "Metaspace", Replacement: "▁", Scheme: "first", Split: new(bool)}
		if !unlessFalse(c.PrefixSpace) {
			f.Splitter.Scheme = "never"
		} else if c.Legacy {
			f.Splitter.Scheme = "always"
		}
		f.Decoder = &stage{Type: "Sequence", Decoders: []*stage{f.Splitter, {Type: "ByteFallback"}}}
		f.Model.ByteFallback, defaults = true, map[string]string{"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
	case class == "GPT2Tokenizer":
		f.Splitter = &stage{Type: "ByteLevel", PrefixSpace: cmp.Or(c.PrefixSpace, new(bool))}
		f.Decoder = f.Splitter
		const end = "<|endoftext|>"
		f.Model.ByteFallback, defaults = false, map[string]string{"unk_token": end, "bos_token": end, "eos_token": end}
	default:
		return nil, fmt.Errorf("tokenizer_class %q is unknown", c.Class)
	}
	f.Added, f.Normalizer, f.Model.IgnoreMerges = nil, nil, false
	for name, text := range defaults {
		if _, set := c.named[name]; !set {
			implied = append(implied, marker{Content: text, Special: true, namedBy: name})
		}
	}
	return implied, nil
}

// namedMarkers returns the markers of markerSettings.
func (c tokenizerConfig) namedMarkers() (all []marker, _ error) {
	hasExtra := false
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(c.named))) { // extra_special_tokens replaces its older name
		value, extra := c.named[name], name == "extra_special_tokens"
		var found []marker
		var err error
		switch {
		case extra && bytes.HasPrefix(value, []byte("{")):
			var byName map[string]marker
			err = json.Unmarshal(value, &byName)
			found = slices.Collect(maps.Values(byName))
		case extra || name == "additional_special_tokens" && !hasExtra:
			err = json.Unmarshal(value, &found)
		case strings.HasSuffix(name, "_token") && bytes.ContainsRune(value, '"'): // not null, nor a switch like add_bos_token
			found = make([]marker, 1)
			err = json.Unmarshal(value, &found[0])
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		for _, m := range found {
			m.Special, m.namedBy, hasExtra = true, name, hasExtra || extra
			all = append(all, m)
		}
	}
	return all, nil
}
