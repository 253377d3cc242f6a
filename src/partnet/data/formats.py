"""File name suffixes, by the kind of file."""

IMAGE_SUFFIXES = set(".jpg .jpeg .jfif .mpo .png .tif .tiff .webp .bmp .gif .avif .heic .heif .hif .jp2 .ppm".split())
# Pillow opens many raw files as TIFF, but decodes only the embedded thumbnail.
RAW_SUFFIXES = set(
    ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .fff .gpr .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef .raf .raw .rw2 "
    ".rwl .sr2 .srf .srw .x3f".split()
)
VIDEO_SUFFIXES = set(".3gp .asf .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .webm .wmv".split())
SIDECAR_SUFFIXES = set(".thm .xmp .aae .json .jsonl .xml .txt .csv .tsv .xlsx .mat .db .ddb .tdb .ini .md".split())
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
TEXT_TABLE_SUFFIXES = {".csv", ".tsv", ".txt"}
TABLE_SUFFIXES = TEXT_TABLE_SUFFIXES | WORKBOOK_SUFFIXES
DRAWING_SUFFIX = ".parts.jpg"
